"""Times what users and administrators ask of a large, full cluster, and how long each holds up
other work.

Meanwhile a probe runs one task after another on a resource of its own. Its slowest, from submission
to end, is the stall. All but the last rows use stand-in agents. The last line is JSON.
"""

import argparse
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import weir_cluster
from harness.clusters import WEIR, Weir, group_name, memory_mib, seconds, started, with_stand_ins

NODES, CPUS, GROUPS = 10_000, 8, 1_000


@dataclass
class Stopwatch:
    weir: Weir
    rows: dict[str, dict[str, float]] = field(default_factory=dict)

    def time(self, name: str, *steps: Callable[[], object], probe: bool = True) -> None:
        cluster, is_done, probes = weir_cluster.Cluster(self.weir.home), threading.Event(), []

        def one_task() -> None:
            cluster.wait(
                cluster.submit(["true"], group="probe", cpus=0, resources={"probe": 1}, env={})
            )

        def keep_probing() -> None:
            while probe and not is_done.wait(0.005):
                probes.append(seconds(one_task))

        prober = threading.Thread(target=keep_probing)
        prober.start()
        try:
            took = sum(map(seconds, steps))
        finally:
            is_done.set()
            prober.join()
        self.rows[name] = {"seconds": round(took, 3)} | (
            {"stall": round(max(probes), 3)} if probes else {}
        )
        print(
            f"{name:56} {took:8.3f} s", f"stall {max(probes):6.3f} s" if probes else "", flush=True
        )

    def until_running(self, job: int, tasks: int) -> None:
        cluster, deadline = weir_cluster.Cluster(self.weir.home), time.monotonic() + 60
        while (running := cluster.job(job).tasks["running"]) < tasks:
            if time.monotonic() > deadline:
                raise TimeoutError(f"job {job} runs only {running} tasks")
            time.sleep(0.005)

    def start(self, tasks: int, *options: object) -> None:
        self.until_running(int(self.weir("submit", *options, "sleep")), tasks)


def restart(weir: Weir) -> None:
    os.kill(weir.pid, signal.SIGKILL)
    weir("manager", "--detach")


def full_cluster(watch: Stopwatch, all_connected: Callable[[], object]) -> None:
    weir, cluster = watch.weir, weir_cluster.Cluster(watch.weir.home)
    watch.time(
        "start a gang of 1,000 on an empty cluster", lambda: watch.start(1000, "--gang", 1000)
    )
    weir("cancel", "--all")
    arrays = [
        cluster.submit(
            ["sleep"], group=group_name(group), array="1-1000", preemptible=True, hold=True
        )
        for group in range(GROUPS)
    ]

    def until_full() -> None:
        while (
            sum(
                group["held"].get("cpu", 0)
                for group in cluster.groups()
                if "/" not in group["name"]
            )
            < NODES * CPUS
        ):
            time.sleep(0.1)

    watch.time("start 80,000 of a million tasks", lambda: weir("release", *arrays), until_full)
    watch.time("why", lambda: weir("why", arrays[-1]))
    for command in ("groups", "nodes", "jobs", "reload"):
        watch.time(command, partial(weir, command))
    # For the last few, any victim would be left worse off than the claimant.
    watch.time(
        "reclaim room for 990 of 1,000 tasks",
        lambda: watch.start(990, "-g", "late", "--array", "1-1000"),
    )
    watch.time(
        "reclaim room for a gang of 1,000", lambda: watch.start(1000, "-g", "later", "--gang", 1000)
    )
    watch.time(
        "restart, until 10,000 agents are back", lambda: restart(weir), all_connected, probe=False
    )
    watch.time(
        "cancel a million tasks, 80,000 of them running",
        lambda: (weir("cancel", *arrays), cluster.wait(arrays)),
    )
    weir("cancel", "--all")


def long_queues(watch: Stopwatch, jobs: int) -> None:
    weir, cluster = watch.weir, weir_cluster.Cluster(watch.weir.home)
    lines = weir.home / "commands"
    lines.write_text(
        "".join(f"./simulate --seed={task} --out=results/{task}.csv\n" for task in range(1_000_000))
    )
    watch.time(
        "submit a million commands", lambda: weir("submit", "--hold", "--each-line", lines, "sleep")
    )
    job = weir.json("jobs", "--state", "waiting")[-1]["id"]
    watch.time(
        "start 80,000 of them",
        lambda: weir("release", job),
        lambda: watch.until_running(job, NODES * CPUS),
    )
    ids = [cluster.submit(["sleep"], env={}) for _ in range(jobs)]
    watch.time(f"jobs, with {jobs:,} waiting", lambda: weir("jobs"))
    watch.time(f"cancel {jobs:,} jobs", lambda: cluster.cancel(*ids))
    weir("cancel", "--all")


def long_history(watch: Stopwatch, tasks: int) -> None:
    weir = watch.weir
    submit = partial(weir, "submit", "--array", f"1-{tasks}", "true")
    watch.time(f"run {tasks:,} tasks", lambda: weir("wait", submit()))
    print(f"the manager has taken at most {memory_mib(weir.pid, 'VmHWM'):.0f} MiB")
    watch.time(
        "restart with that history, until it answers",
        lambda: restart(weir),
        lambda: weir("jobs"),
        probe=False,
    )


def real_node(watch: Stopwatch) -> None:
    weir, cluster = watch.weir, weir_cluster.Cluster(watch.weir.home)
    job = weir("submit", "--", "head", "-c", 10**9, "/dev/zero").strip()
    weir("wait", job)
    logs = partial(
        subprocess.run,
        [WEIR, "logs", job],
        env=weir.environment,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    watch.time("logs of 1 GB", logs)

    def arrive(group: str) -> float:
        began, job = (
            time.perf_counter(),
            cluster.submit(["sleep", "0.001"], group=group, array="1-1000000"),
        )
        watch.until_running(job, CPUS // 2)
        took = time.perf_counter() - began
        cluster.cancel(job)
        time.sleep(0.2)
        return took

    cluster.submit(["sleep", "0.001"], group="flood", array="1-1000000")
    time.sleep(1)
    slowest = max(arrive(f"late{number}") for number in range(20))
    watch.rows["share"] = {"seconds": round(slowest, 3)}
    print(f"{'a share among tasks of 1 ms, the slowest of 20':56} {slowest:8.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000, help="that wait, each with one task")
    parser.add_argument(
        "--history", type=int, default=10_000_000, help="tasks that run before the restart"
    )
    args = parser.parse_args()

    with with_stand_ins(NODES, CPUS, GROUPS, '[policy]\nreclaim_after = "0s"\n') as (
        weir,
        all_connected,
    ):
        watch = Stopwatch(weir)
        full_cluster(watch, all_connected)
        long_queues(watch, args.jobs)
        long_history(watch, args.history)
    with started("up", "--cpus", CPUS, "--resource", "probe=1") as watch.weir:
        real_node(watch)
    print(json.dumps(watch.rows))


if __name__ == "__main__":
    main()
