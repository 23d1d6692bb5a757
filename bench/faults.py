"""Runs real tasks on a manager and three agents under seeded faults, and checks what R8 promises.

It needs root, and libfaketime to step the daemons' clocks. The last line is JSON, and the exit code is 0 only
if nothing went wrong.
"""

import argparse
import contextlib
import glob
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import weir_cluster as weir
from hosts import Host, Site, eventually, open_site

CONFIG = '[policy]\nlease = "3s"\ngrace = "0.5s"\n'
# A lock that cannot be had at once shows two live attempts at a task, or two owners of a GPU. The locks pass
# to a child in a session of its own, which must be gone too before the next may start.
TASK = """
exec 8> "locks/$WEIR_JOB.$WEIR_TASK" 9> "locks/$WEIR_NODE.${CUDA_VISIBLE_DEVICES:-$WEIR_JOB.$WEIR_TASK}"
read -r uptime _ < /proc/uptime
start="$WEIR_JOB $WEIR_TASK $uptime starts on $WEIR_NODE for $0 s with GPUs [$CUDA_VISIBLE_DEVICES]"
flock -n 8 || echo "$start" >> overlapped
flock -n 9 || echo "$start" >> shared
echo "$start" >> ran
[ "$0" = 0 ] || { setsid sleep 1000 & sleep "$0"; kill $!; seq 1000; }
"""
# How many tasks, how long each takes, and the options.
KINDS = [
    (150, 0, {}),
    (150, 0, {"retries": 5}),
    (10, 0.1, {"gpus": 1}),
    (2, 3, {"gpus": 1, "retries": 5}),
    (1, 16, {"retries": 5}),
    (1, 16, {}),
]


class Trial:
    def __init__(self, site: Site) -> None:
        self.site, self.manager = site, site.add("manager")
        self.agents = [site.add(f"n{number}") for number in (1, 2, 3)]
        (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
        (site.folder / "locks").mkdir()
        (site.folder / "config.toml").write_text(CONFIG)
        for host in site.hosts:
            host.run("mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", host.inner_home)
            self.set_clock(host, 0)
            host.environment |= {
                "LD_PRELOAD": library,
                "FAKETIME_TIMESTAMP_FILE": f"{host.inner_home}.clock",
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_DISABLE_SHM": "1",
            }
        token = self.manager.weir(
            "manager", "--detach", "--config", "config.toml", "--listen", self.manager.address
        ).split()[-1]
        for agent in self.agents:
            agent.weir("agent", "--join", token, "--detach", "--cpus", 8, "--gpus", 2)
        self.cluster = weir.Cluster(self.manager.home)
        self.acknowledged: dict[int, tuple[int, bool]] = {}
        self.history: list[tuple[float, str]] = []

    def role(self, host: Host) -> str:
        return "manager" if host is self.manager else "agent"

    def set_clock(self, host: Host, offset: int) -> None:
        (draft := self.site.folder / f"{host.name}.draft").write_text(f"{offset:+}\n")
        draft.replace(self.site.folder / f"{host.name}.clock")

    def crash(self, host: Host, dice: random.Random) -> None:
        host.kill(self.role(host))
        time.sleep(dice.choice([0, 0, 0.3, 1, 7 if host in self.agents else 1]))
        host.weir(self.role(host), "--detach")

    def kill_supervisor(self, host: Host, dice: random.Random) -> None:
        supervisors = [pid for pid, name in host.processes().items() if name == "weir-supervisor"]
        with contextlib.suppress(ProcessLookupError, IndexError):
            os.kill(dice.choice(supervisors), signal.SIGKILL)

    def partition(self, host: Host, dice: random.Random) -> None:
        host.plug(False)
        time.sleep(dice.choice([0.5, 1, 2, 4, 13 if host in self.agents else 2]))
        host.plug(True)

    def fill_disk(self, host: Host, dice: random.Random) -> None:
        subprocess.run(["dd", "if=/dev/zero", f"of={host.home}/filler", "bs=1M"], capture_output=True)
        time.sleep(dice.uniform(0.5, 2))
        (host.home / "filler").unlink()

    def step_clock(self, host: Host, dice: random.Random) -> None:
        self.set_clock(host, dice.choice([-7200, -30, 0, 30, 7200]))

    def inject(self, count: int, dice: random.Random) -> Counter[str]:
        """A host has one fault at a time, and hosts have theirs at once."""
        kinds: list[Callable[[Host, random.Random], None]] = [
            self.crash,
            self.crash,
            self.partition,
            self.fill_disk,
            self.step_clock,
            self.kill_supervisor,
        ]
        made, ongoing = Counter[str](), dict[str, Future[None]]()
        with ThreadPoolExecutor(len(self.site.hosts)) as threads:
            for _ in range(count):
                fault = dice.choice(kinds)
                host = dice.choice(self.agents if fault == self.kill_supervisor else self.site.hosts)
                if host.name in ongoing:
                    ongoing[host.name].result()
                ongoing[host.name] = threads.submit(fault, host, random.Random(dice.random()))
                made[fault.__name__] += 1
                self.history.append(
                    (time.clock_gettime(time.CLOCK_BOOTTIME), f"{fault.__name__} {host.name}")
                )
                time.sleep(dice.uniform(0, 0.6))
        for healing in ongoing.values():
            healing.result()
        return made

    def feed(self, tasks: int, dice: random.Random, faults_are_over: threading.Event) -> None:
        while not faults_are_over.is_set() or sum(size for size, _ in self.acknowledged.values()) < tasks:
            size, seconds, options = dice.choice(KINDS)
            try:
                if len(self.cluster.jobs(state="waiting")) > 2:
                    time.sleep(0.05)
                    continue
                job = self.cluster.submit(
                    ["sh", "-c", TASK, str(seconds)],
                    array=range(size),
                    group=dice.choice("abc"),
                    cwd=self.site.folder,
                    env={"PATH": os.environ["PATH"]},
                    gpus=options.get("gpus"),
                    retries=options.get("retries", 0),
                )
                self.acknowledged[job] = (size, "retries" in options)
            except weir.WeirError as error:
                if error.code not in ("no_cluster", "unavailable", "system"):
                    raise
                time.sleep(0.05)

    def lines(self, name: str) -> list[str]:
        path = self.site.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def explain(self) -> None:
        """Prints what led up to each clash: the faults before it, and the task's attempts."""
        for kind in ("overlapped", "shared"):
            for job, task, at, *_ in map(str.split, self.lines(kind)):
                starts = [line for line in self.lines("ran") if line.startswith(f"{job} {task} ")]
                events = [(float(line.split()[2]), line.split(maxsplit=3)[3]) for line in starts]
                events += [event for event in self.history if 0 <= float(at) - event[0] < 20]
                story = [f"{moment - float(at):+7.2f} s  {event}" for moment, event in sorted(events)]
                print(f"{kind}: job {job}, task {task}", *story, sep="\n  ", file=sys.stderr)

    def judge(self) -> dict[str, int]:
        jobs = {
            job.id: job for job in self.cluster.wait([job.id for job in self.cluster.jobs()], timeout=300)
        }
        runs = Counter((int(job), int(task)) for job, task, *_ in map(str.split, self.lines("ran")))
        ran_in = Counter(job for job, _ in runs)

        def is_lost(job: int) -> bool:
            counts = jobs[job].tasks if job in jobs else {"succeeded": -1, "failed": 0}
            is_whole = counts["succeeded"] + counts["failed"] == self.acknowledged[job][0]
            return not is_whole or counts["succeeded"] > ran_in[job]

        def left() -> list[str]:
            return [
                name
                for host in self.site.hosts
                for name in host.processes().values()
                if not name.startswith("weir")
            ]

        with contextlib.suppress(TimeoutError):
            eventually(lambda: not left() and all(node["state"] == "up" for node in self.cluster.nodes()))
        return {
            "tasks": sum(size for size, _ in self.acknowledged.values()),
            "failed_by_a_fault": sum(job.tasks["failed"] for job in jobs.values()),
            "retried": sum(count - 1 for count in runs.values()),
            "lost": sum(map(is_lost, self.acknowledged)),
            "repeated": sum(
                count > 1 and not self.acknowledged.get(job, (0, True))[1] for (job, _), count in runs.items()
            ),
            "overlapped": len(self.lines("overlapped")),
            "gpus_shared": len(self.lines("shared")),
            "processes_left": len(left()),
            "grants_left": sum(node["grants"] for node in self.cluster.nodes()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument(
        "--tasks", type=int, default=20_000, help="at least; they keep coming while faults do"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--weir", type=Path, default=Path(__file__).resolve().parent.parent / "target/release/weir"
    )
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with open_site(args.weir) as site, ThreadPoolExecutor(1) as thread:
        trial, faults_are_over = Trial(site), threading.Event()
        feeding = thread.submit(trial.feed, args.tasks, random.Random(-args.seed), faults_are_over)
        try:
            faults = trial.inject(args.faults, random.Random(args.seed))
            faults_are_over.set()
            feeding.result(timeout=600)
            verdict = trial.judge()
            trial.explain()
        except BaseException:
            for log in (log for host in site.hosts for log in host.home.glob("*.log")):
                print(log.parent.name, *log.read_text().splitlines()[-10:], sep="\n  ", file=sys.stderr)
            print(
                trial.manager.attempt("sh", "-c", "./weir nodes; ./weir jobs").stdout,
                file=sys.stderr,
                flush=True,
            )
            site.close()
            os._exit(1)
    print(json.dumps({"seed": args.seed, "faults": faults.total(), "kinds": faults, **verdict}))
    sys.exit(
        any(
            verdict[wrong]
            for wrong in ("lost", "repeated", "overlapped", "gpus_shared", "processes_left", "grants_left")
        )
    )


if __name__ == "__main__":
    main()
