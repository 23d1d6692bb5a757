"""A steady load of real tasks, and the judgment of whether R8 held for it."""

import contextlib
import itertools
import os
import random
import sys
import threading
import time
from collections import Counter

import weir_cluster as weir
from harness.hosts import Site, eventually

WRONGS = ("lost", "repeated", "overlapped", "gpus_shared", "processes_left", "grants_left")
# A lock that cannot be had at once shows two live attempts at a task, or two owners of a GPU. The
# locks pass to a child in a session of its own, which must be gone too before the next may start.
TASK = """
exec 8> "locks/$WEIR_JOB.$WEIR_TASK"
exec 9> "locks/$WEIR_NODE.${CUDA_VISIBLE_DEVICES:-$WEIR_JOB.$WEIR_TASK}"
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


class Workload:
    def __init__(self, site: Site, cluster: weir.Cluster) -> None:
        self.site, self.cluster, self.kinds = site, cluster, KINDS
        self.acknowledged: dict[int, tuple[int, bool]] = {}
        self.history: list[tuple[float, str]] = []
        (site.folder / "locks").mkdir()

    def feed(self, tasks: int, dice: random.Random, faults_are_over: threading.Event) -> None:
        numbers = itertools.count()
        while (
            not faults_are_over.is_set()
            or sum(size for size, _ in self.acknowledged.values()) < tasks
        ):
            size, seconds, options = dice.choice(self.kinds)
            try:
                if len(self.cluster.jobs(state="waiting")) > 2:
                    time.sleep(0.05)
                    continue
                job = self.cluster.submit(
                    ["sh", "-c", TASK, str(seconds)],
                    array=range(size),
                    name=f"job-{next(numbers)}",
                    group=dice.choice("abc"),
                    cwd=self.site.folder,
                    env={"PATH": os.environ["PATH"]},
                    gpus=options.get("gpus"),
                    retries=options.get("retries", 0),
                )
                self.acknowledged[job] = (size, "retries" in options)
            except weir.WeirError as error:
                # The last two come while a fault has filled the manager's disk, or nearly.
                if error.code not in ("no_cluster", "unavailable", "system", "over_limit"):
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
                story = [
                    f"{moment - float(at):+7.2f} s  {event}" for moment, event in sorted(events)
                ]
                print(f"{kind}: job {job}, task {task}", *story, sep="\n  ", file=sys.stderr)

    def judge(self) -> dict[str, int]:
        jobs = {
            job.id: job
            for job in self.cluster.wait([job.id for job in self.cluster.jobs()], timeout=300)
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
                if not name.startswith(("weir", "etcd"))
            ]

        with contextlib.suppress(TimeoutError):
            eventually(
                lambda: not left() and all(node["state"] == "up" for node in self.cluster.nodes())
            )
        return {
            "tasks": sum(size for size, _ in self.acknowledged.values()),
            "failed_by_a_fault": sum(job.tasks["failed"] for job in jobs.values()),
            "retried": sum(count - 1 for count in runs.values()),
            "lost": sum(map(is_lost, self.acknowledged)),
            "repeated": len(jobs)
            - len({job.name for job in jobs.values()})
            + sum(
                count > 1 and not self.acknowledged.get(job, (0, True))[1]
                for (job, _), count in runs.items()
            ),
            "overlapped": len(self.lines("overlapped")),
            "gpus_shared": len(self.lines("shared")),
            "processes_left": len(left()),
            "grants_left": sum(node["grants"] for node in self.cluster.nodes()),
        }
