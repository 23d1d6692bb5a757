"""Runs Weir, HyperQueue and Slurm side by side, and prints the table. The last line is JSON.

Weir has its defaults: every submission, launch and exit is synced to disk, and every task has a
cgroup.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import hq_peer
import scale
import weir_cluster
from harness import slurm_peer
from harness.clusters import WEIR, drive, memory_mib, seconds, started

LAUNCHES = [
    ("/bin/true, no output", ["/bin/true"], False),
    ("/bin/true, output kept", ["/bin/true"], True),
    ("/bin/echo, output kept", ["/bin/echo", "a line"], True),
]
LISTED_JOBS, WAITING_TASKS = 10_000, 1_000_000
# The first two take both CPUs, and the rest wait.
SLEEPER = ["sbatch", "--output=/dev/null", "--wrap=sleep 3600"]
NO_SLURM = "SKIPPED: the rows against Slurm need root, and Debian's slurmctld, slurmd and munge"


@dataclass
class Row:
    work: str
    unit: str
    weir: float
    peer: str
    theirs: float
    target: float

    @property
    def lead(self) -> float:
        return self.weir / self.theirs if self.unit == "/s" else self.theirs / self.weir

    def __str__(self) -> str:
        ours, theirs = (
            f"{figure:,.{0 if figure >= 100 else 2}f}" for figure in (self.weir, self.theirs)
        )
        verdict = "met" if self.lead >= self.target else "MISSED"
        figures = f"{ours:>8} {theirs:>8} {self.unit:3} {self.peer:10}"
        return f"{self.work:42} {figures} {self.lead:6.2f}x of {self.target:4}x {verdict}"


def in_turn(runs: int, *contenders: Callable[[], float]) -> list[float]:
    """Each one's median. Taking turns shares the machine's slow spells between them."""
    rounds = [[contender() for contender in contenders] for _ in range(runs)]
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def seconds_to_run(command: list[str], tasks: int, cpus: int, keep_output: bool) -> float:
    with started("up", "--cpus", cpus) as weir:
        options = ["--array", f"1-{tasks}", *([] if keep_output else ["--output", "none"])]
        took = seconds(lambda: weir("wait", weir("submit", *options, "--", *command)))
        if weir.json("job", 1)["tasks"]["succeeded"] != tasks:
            raise RuntimeError("not every task ran")
        return took


def bare_seconds(command: list[str], tasks: int) -> float:
    return tasks / float(drive("spawn", tasks, *command))


def launch(runs: int, tasks: int) -> Iterator[Row]:
    for work, command, keep_output in LAUNCHES:
        for cpus in (2, 64):
            size = (command, tasks, cpus, keep_output)
            contenders = [partial(seconds_to_run, *size)]
            contenders += [partial(hq_peer.seconds_to_run, *size, workers) for workers in (1, 2)]
            contenders += [partial(bare_seconds, command, tasks)]
            ours, *others = (tasks / took for took in in_turn(runs, *contenders))
            yield Row(f"{work}, {cpus} CPUs", "/s", ours, "HyperQueue", max(others[:2]), 2)
            yield Row(f"{work}, {cpus} CPUs", "/s", ours, "bare loop", others[2], 0.75)


def median_ms(work: Callable[[], object], times: int, pause: float = 0) -> float:
    def once() -> float:
        time.sleep(pause)
        return seconds(work) * 1e3

    return statistics.median(once() for _ in range(times))


def latency(runs: int, _tasks: int) -> Iterator[Row]:
    with (
        started("up", "--cpus", 2) as weir,
        hq_peer.one_task() as theirs,
        socket.socket(socket.AF_UNIX) as link,
    ):
        link.connect(str(weir.home / "weir.sock"))
        environment = [f"{name}={value}" for name, value in os.environ.items()]
        # As HyperQueue's is, the description is made off the clock.
        job = json.dumps(
            {"command": ["/bin/true"], "folder": "/", "environment": environment, "output": "none"}
        )

        def post(path: str, body: str) -> Any:
            link.sendall(
                f"POST {path} HTTP/1.1\r\nhost: weir\r\ncontent-length: "
                f"{len(body)}\r\n\r\n{body}".encode()
            )
            return json.loads(link.recv(65536).partition(b"\r\n\r\n")[2])

        def over_http() -> None:
            if post("/v1/jobs/wait", json.dumps({"jobs": {"ids": [post("/v1/jobs", job)["id"]]}}))[
                "unsuccessful"
            ]:
                raise RuntimeError("the task failed")

        cluster = weir_cluster.Cluster(weir.home)

        def from_python() -> None:
            if cluster.wait(cluster.submit(["/bin/true"], output="none")).state != "succeeded":
                raise RuntimeError("the task failed")

        for work, pause, target in (("idle", 0.05, 1), ("back to back", 0, 20)):
            ways = (over_http, from_python, theirs)
            *ours, their_ms = in_turn(runs, *(partial(median_ms, way, 50, pause) for way in ways))
            for way, weir_ms in zip(("over HTTP", "from Python"), ours, strict=True):
                yield Row(f"one task {way}, {work}", "ms", weir_ms, "HyperQueue", their_ms, target)


def shell_seconds(environment: Mapping[str, str], command: Sequence[object], times: int) -> float:
    loop = [
        "/bin/bash",
        "-c",
        f'for ((i = 0; i < {times}; i++)); do "$@" || exit; done',
        "-",
        *map(str, command),
    ]
    quiet = subprocess.DEVNULL
    return seconds(
        lambda: subprocess.run(
            loop, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, check=True
        )
    )


def commands(runs: int, _tasks: int) -> Iterator[Row]:
    if not slurm_peer.is_available():
        print(NO_SLURM)
        return
    with started("up", "--cpus", 2) as weir, slurm_peer.started(2) as slurm:

        def race(
            ours: Sequence[object], theirs: Sequence[object], times: int, rounds: int = runs
        ) -> list[float]:
            weir_loop = partial(shell_seconds, weir.environment, [WEIR, *ours], times)
            return [
                took / times
                for took in in_turn(rounds, weir_loop, partial(shell_seconds, slurm, theirs, times))
            ]

        ours, theirs = race(["run", "--", "true"], ["srun", "true"], 50)
        yield Row("weir run -- true", "ms", ours * 1e3, "srun", theirs * 1e3, 6)
        ours, theirs = race(
            ["submit", "--", "sleep", "3600"], SLEEPER, LISTED_JOBS // 10, rounds=10
        )
        yield Row("weir submit in a shell loop", "/s", 1 / ours, "sbatch", 1 / theirs, 2)
        ours, theirs = race(["jobs"], ["squeue"], 5)
        yield Row(f"weir jobs, {LISTED_JOBS:,} jobs", "ms", ours * 1e3, "squeue", theirs * 1e3, 2)


def slurm_commands(runs: int, _tasks: int) -> Iterator[Row]:
    if not slurm_peer.is_available():
        print(NO_SLURM)
        return
    with started("up", "--cpus", 2) as weir, slurm_peer.started(2) as real:
        weir("slurm", "install", weir.home / "bin")
        ours = {**weir.environment, "PATH": f"{weir.home}/bin:{real['PATH']}"}

        def race(work: str, command: list[str], times: int, rounds: int = runs) -> Row:
            loops = (partial(shell_seconds, side, command, times) for side in (ours, real))
            weir_ms, their_ms = (took / times * 1e3 for took in in_turn(rounds, *loops))
            return Row(work, "ms", weir_ms, "Slurm", their_ms, 2)

        yield race("srun true", ["srun", "true"], 50)
        # `sbatch --wait` would add the seconds between Slurm's polls.
        until_done = "while [[ $(squeue --noheader) ]]; do sleep 0.05; done"
        array = f"sbatch --array=1-1000 --output=/dev/null --wrap=true && {until_done}"
        yield race("an array of 1,000", ["/bin/bash", "-c", array], 1)
        yield race("sbatch in a shell loop", SLEEPER, LISTED_JOBS // 10, rounds=10)
        yield race(f"squeue, {LISTED_JOBS:,} jobs", ["squeue"], 5)


def weir_hold(lines: str | None) -> tuple[float, float]:
    with started("up", "--cpus", 1) as weir:
        weir("submit", "--", "sleep", 3600)
        (weir.home / "commands").write_text(lines or "")
        options = (
            ["--each-line", weir.home / "commands"]
            if lines
            else ["--array", f"1-{WAITING_TASKS}", "true"]
        )
        took = seconds(lambda: weir("submit", *options))
        time.sleep(1)
        return took, memory_mib(weir.pid)


def waiting(runs: int, _tasks: int) -> Iterator[Row]:
    own = [
        ["./simulate", f"--seed={task}", f"--out=results/{task}.csv"]
        for task in range(WAITING_TASKS)
    ]
    lines = "\n".join(map(" ".join, own))
    rounds = [(*weir_hold(lines), *weir_hold(None), *hq_peer.hold(own)) for _ in range(runs)]
    *ours, their_seconds, their_mib = (
        statistics.median(figures) for figures in zip(*rounds, strict=True)
    )
    for work, (took, mib) in (("own commands", ours[:2]), ("as an array", ours[2:])):
        yield Row(
            f"a million waiting, {work}: time",
            "ms",
            took * 1e3,
            "HyperQueue",
            their_seconds * 1e3,
            2,
        )
        yield Row(f"a million waiting, {work}: memory", "MiB", mib, "HyperQueue", their_mib, 4)


def at_scale(runs: int, _tasks: int) -> Iterator[Row]:
    figures = scale.measure(runs)
    yield Row("scheduler alone, grants", "/s", figures["core_grants_per_s"], "target", 500_000, 1)
    yield Row(
        "manager and stand-in agents, tasks",
        "/s",
        figures["manager_tasks_per_s"],
        "target",
        80_000,
        1,
    )
    yield Row(
        "manager and stand-in agents, memory", "MiB", figures["manager_peak_mib"], "target", 1024, 1
    )
    yield Row("cost of a grant at ten times the size", "x", figures["tenfold_cost"], "target", 2, 1)


PARTS = {
    part.__name__: part for part in (launch, latency, commands, slurm_commands, waiting, at_scale)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tasks", type=int, default=20_000, help="that are launched")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    print(f"{'':42} {'Weir':>8} {'peer':>8}")
    rows = []
    for part in args.only:
        for row in PARTS[part](args.runs, args.tasks):
            print(row, flush=True)
            rows.append(asdict(row))
    print(json.dumps({"runs": args.runs, "rows": rows}))


if __name__ == "__main__":
    main()
