"""Runs real tasks on three etcd members, two managers and three agents, under seeded faults.

A takeover is timed from the fault until a task that was submitted after it has been seen to end. It
needs root. The last line is JSON, and the exit code is 0 only if nothing went wrong.
"""

import argparse
import json
import os
import random
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import weir_cluster as weir
from harness.clusters import WEIR
from harness.hosts import Host, Site, eventually, open_site
from harness.replicated import Etcd, leader_among, start_managers
from harness.workload import KINDS, WRONGS, Workload

PROBE = "./weir wait $(./weir submit --name probe-$$ --cpus 0 --resource probe=1 true)"


class Trial(Workload):
    def __init__(self, site: Site, dice: random.Random) -> None:
        self.etcd, self.dice = Etcd(site), dice
        self.managers = [site.add(f"m{number}") for number in (1, 2)]
        self.agents = [site.add(f"n{number}") for number in (1, 2, 3)]
        self.etcd.await_health()
        token = start_managers(self.managers, self.etcd)
        for agent in self.agents:
            agent.weir(
                "agent", "--join", token, "--detach", "--cpus=4", "--gpus=2", "--resource=probe=1"
            )
        super().__init__(site, weir.Cluster(self.agents[0].home))
        self.kinds = [(size // 3 + 1, min(seconds, 6), options) for size, seconds, options in KINDS]

    @contextmanager
    def kill_leader(self, leader: Host) -> Iterator[None]:
        leader.kill("manager")
        yield
        leader.weir("manager", "--detach")

    @contextmanager
    def pause_leader(self, leader: Host) -> Iterator[None]:
        os.kill(leader.pid("manager"), signal.SIGSTOP)
        yield
        os.kill(leader.pid("manager"), signal.SIGCONT)

    @contextmanager
    def cut_from_etcd(self, leader: Host) -> Iterator[None]:
        leader.cut(self.etcd.hosts, True)
        yield
        leader.cut(self.etcd.hosts, False)

    @contextmanager
    def cut_from_agents(self, leader: Host) -> Iterator[None]:
        leader.cut(self.agents, True)
        yield
        leader.cut(self.agents, False)

    @contextmanager
    def lose_etcd_member(self, _: Host) -> Iterator[None]:
        member, is_killed = self.dice.choice(self.etcd.hosts), self.dice.random() < 0.5
        self.etcd.kill(member) if is_killed else member.plug(False)
        yield
        self.etcd.start(member) if is_killed else member.plug(True)
        self.etcd.await_health()

    def inject(self, count: int) -> dict[str, list[float]]:
        """One at a time, and each kind as often as the others.

        Returns how long each held the cluster up.
        """
        kinds: list[Callable[[Host], AbstractContextManager[None]]] = [
            self.kill_leader,
            self.pause_leader,
            self.cut_from_etcd,
            self.cut_from_agents,
            self.lose_etcd_member,
        ]
        faults, took = (kinds * count)[:count], defaultdict(list)
        self.dice.shuffle(faults)
        for fault in faults:
            eventually(lambda: len(self.cluster.status()["managers"]) == 2)
            # One that made way does not lead again at once.
            time.sleep(self.dice.uniform(1, 3))
            leader = eventually(lambda: leader_among(self.managers, self.agents[2]))
            assert leader
            self.history.append(
                (time.clock_gettime(time.CLOCK_BOOTTIME), f"{fault.__name__} {leader.name}")
            )
            began = time.monotonic()
            with fault(leader):
                self.agents[1].run("sh", "-ec", PROBE)
                took[fault.__name__].append(round(time.monotonic() - began, 2))
                time.sleep(self.dice.uniform(0, 1))
            print(
                fault.__name__,
                leader.name,
                took[fault.__name__][-1],
                "s",
                file=sys.stderr,
                flush=True,
            )
        return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--weir", type=Path, default=WEIR)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with open_site(args.weir) as site, ThreadPoolExecutor(1) as thread:
        trial, faults_are_over = Trial(site, random.Random(args.seed)), threading.Event()
        feeding = thread.submit(trial.feed, 0, random.Random(-args.seed), faults_are_over)
        try:
            took = trial.inject(args.faults)
            faults_are_over.set()
            feeding.result(timeout=600)
            verdict = trial.judge()
            trial.explain()
        except BaseException:
            site.give_up()
    longest = {kind: max(times) for kind, times in took.items()}
    figures = {"faults": sum(map(len, took.values())), "longest_takeover_s": max(longest.values())}
    print(json.dumps({"seed": args.seed, **figures, "longest_by_kind": longest, **verdict}))
    sys.exit(any(verdict[wrong] for wrong in WRONGS))


if __name__ == "__main__":
    main()
