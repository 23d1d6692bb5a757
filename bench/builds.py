"""Times this build beside another, to show what a change costs. The last line is JSON.

It has Weir's side of what peers.py and scale.py measure. The other build's `weir-bench` must be
beside its `weir`.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import scale
import weir_cluster
from harness.clusters import DRIVERS, WEIR, Build, Weir, memory_mib, seconds, started

TASKS = 20_000
COMMANDS = 500
LISTED_JOBS = 10_000
WAITING_TASKS = 1_000_000
# Each figure, by its name. In all of them more is better.
Figures = dict[str, float]


def launch(name: str, command: list[str], options: list[str], cpus: int, program: Path) -> Figures:
    with started("up", "--cpus", cpus, program=program) as weir:
        submit = ["submit", "--array", f"1-{TASKS}", *options, "--", *command]
        took = seconds(lambda: weir("wait", weir(*submit)))
        return {f"{name}, {cpus} CPUs": TASKS / took}


def shell_rate(weir: Weir, line: str, times: int) -> float:
    """Slurm's commands are in the home, and `$0` is Weir's own."""
    loop = ["bash", "-ec", f"for _ in $(seq {times}); do {line}; done", str(weir.program)]
    environment = {**weir.environment, "PATH": f"{weir.home}/bin:{weir.environment['PATH']}"}
    quiet = subprocess.DEVNULL
    run = partial(
        subprocess.run, loop, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, check=True
    )
    return times / seconds(run)


def commands(program: Path) -> Figures:
    with started("up", "--cpus", 2, program=program) as weir:
        weir("slurm", "install", weir.home / "bin")
        sbatch = "sbatch --hold --output=/dev/null --wrap=true"
        figures = {
            "weir run": shell_rate(weir, '"$0" run -- true', COMMANDS),
            "srun": shell_rate(weir, "srun true", COMMANDS // 4),
            "weir submit": shell_rate(weir, '"$0" submit --hold -- true', COMMANDS),
            "sbatch": shell_rate(weir, sbatch, COMMANDS),
        }
        cluster = weir_cluster.Cluster(weir.home)
        for _ in range(LISTED_JOBS - 2 * COMMANDS):
            cluster.submit(["true"], hold=True)
        figures[f"weir jobs, of {LISTED_JOBS:,}"] = shell_rate(weir, '"$0" jobs', 20)
        figures[f"squeue, of {LISTED_JOBS:,}"] = shell_rate(weir, "squeue", 20)
        return figures


def one_task(program: Path) -> Figures:
    with started("up", "--cpus", 2, program=program) as weir:
        cluster = weir_cluster.Cluster(weir.home)

        def run_one(pause: float) -> float:
            time.sleep(pause)
            return seconds(lambda: cluster.wait(cluster.submit(["/bin/true"], output="none")))

        idle = statistics.median(run_one(0.02) for _ in range(50))
        busy = statistics.median(run_one(0) for _ in range(500))
        return {"one task from Python, idle": 1 / idle, "the same, back to back": 1 / busy}


def waiting(program: Path) -> Figures:
    with started("up", "--cpus", 1, program=program) as weir:
        weir("submit", "--", "sleep", 3600)
        lines = (f"./simulate --seed={task} --out={task}.csv" for task in range(WAITING_TASKS))
        (weir.home / "commands").write_text("\n".join(lines))
        took = seconds(lambda: weir("submit", "--each-line", weir.home / "commands"))
        time.sleep(1)
        return {
            "commands submitted from a list": WAITING_TASKS / took,
            "those that wait in a MiB": WAITING_TASKS / memory_mib(weir.pid),
        }


def build_of(program: Path) -> Build:
    return Build(program, program.with_name(DRIVERS.name))


def scheduler(program: Path) -> Figures:
    return {"scheduler alone, grants": scale.core_grants_per_s(1, 1000, 1, build_of(program))}


def manager(program: Path) -> Figures:
    rate, memory = scale.manager_tasks_per_s(1, 4, scale.TASKS, build_of(program))
    return {
        "manager with stand-ins, tasks": rate,
        "its nodes in a GiB": scale.NODES * 1024 / memory,
    }


ECHO = ["/bin/echo", "a line"]
PARTS: dict[str, list[Callable[[Path], Figures]]] = {
    "launch": [
        partial(launch, "/bin/true, no output", ["/bin/true"], ["--output", "none"], 2),
        partial(launch, "/bin/true, output kept", ["/bin/true"], [], 64),
        partial(launch, "/bin/echo, output kept", ECHO, [], 2),
        partial(launch, "/bin/echo, output kept", ECHO, [], 64),
    ],
    "commands": [commands],
    "latency": [one_task],
    "waiting": [waiting],
    "scheduler": [scheduler],
    "manager": [manager],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other build's binary")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    print(f"{'A second':36} {'this':>9} {'other':>9} {'ratio':>6}  in each turn")
    table = {}
    for measure in (measure for part in args.only for measure in PARTS[part]):
        # Taking turns shares the machine's slow spells between the two.
        turns = [(measure(WEIR), measure(args.other.resolve())) for _ in range(args.runs)]
        for name in turns[0][0]:
            this = statistics.median(ours[name] for ours, _ in turns)
            other = statistics.median(theirs[name] for _, theirs in turns)
            ratios = " ".join(f"{ours[name] / theirs[name]:.2f}" for ours, theirs in turns)
            table[name] = {"this": this, "other": other}
            print(f"{name:36} {this:9.1f} {other:9.1f} {this / other:6.2f}  {ratios}", flush=True)
    print(json.dumps(table))


if __name__ == "__main__":
    main()
