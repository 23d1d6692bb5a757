"""Times launching many tiny tasks through Weir and through HyperQueue, turn and turn about.

Weir has its defaults: every launch and exit is synced to disk. The last line is JSON.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import hq_peer

TARGET = Path(__file__).resolve().parent.parent / "target"
# The work, its command, the declared CPUs, and whether output is kept.
ROWS = [
    ("/bin/true, no output", ["/bin/true"], 2, False),
    ("/bin/true, no output", ["/bin/true"], 64, False),
    ("/bin/true, output kept", ["/bin/true"], 2, True),
    ("/bin/echo, output kept", ["/bin/echo", "a line"], 64, True),
]


def weir_seconds(command: list[str], tasks: int, cpus: int, keep_output: bool) -> float:
    # Not in /tmp, which may be memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="weir-bench-", dir=TARGET) as home:

        def weir(*arguments: str) -> bytes:
            environment = {**os.environ, "WEIR_HOME": home}
            program = TARGET / "release/weir"
            return subprocess.run(
                [program, *arguments], env=environment, capture_output=True, check=True
            ).stdout

        weir("up", "--detach", "--cpus", str(cpus))
        try:
            start = time.perf_counter()
            weir(
                "submit",
                "--array",
                f"1-{tasks}",
                *([] if keep_output else ["--output", "none"]),
                "--",
                *command,
            )
            weir("wait", "1")
            seconds = time.perf_counter() - start
            if json.loads(weir("job", "1", "--json"))["tasks"]["succeeded"] != tasks:
                raise RuntimeError("not every task ran")
            return seconds
        finally:
            weir("down", "--cancel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    print(f"{'tasks a second':24} {'CPUs':>4} {'Weir':>6} {'HyperQueue':>10} {'workers':>7} {'ratio':>5}")
    results = []
    for work, command, cpus, keep_output in ROWS:
        ours: list[float] = []
        theirs: dict[int, list[float]] = {1: [], 2: []}
        for _ in range(args.runs):
            ours.append(args.tasks / weir_seconds(command, args.tasks, cpus, keep_output))
            for workers, rates in theirs.items():
                rates.append(
                    args.tasks / hq_peer.seconds_to_run(command, args.tasks, cpus, keep_output, workers)
                )
        weir = statistics.median(ours)
        peer, workers = max((statistics.median(rates), workers) for workers, rates in theirs.items())
        print(f"{work:24} {cpus:4} {weir:6.0f} {peer:10.0f} {workers:7} {weir / peer:5.1f}", flush=True)
        results.append(
            {"work": work, "cpus": cpus, "weir_per_s": round(weir), "hyperqueue_per_s": round(peer)}
        )
    print(json.dumps({"tasks": args.tasks, "runs": args.runs, "rows": results}))


if __name__ == "__main__":
    main()
