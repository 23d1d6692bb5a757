"""Times this build beside another, to show what a change costs. The last line is JSON."""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.clusters import WEIR, seconds, started

TASKS = 20_000
COMMANDS = 500


def launch_rate(command: list[str], options: list[str], cpus: int, program: Path) -> float:
    with started("up", "--cpus", cpus, program=program) as weir:
        took = seconds(
            lambda: weir("wait", weir("submit", "--array", f"1-{TASKS}", *options, "--", *command))
        )
        return TASKS / took


def command_rate(arguments: str, program: Path) -> float:
    with started("up", "--cpus", 2, program=program) as weir:
        loop = [
            "bash",
            "-ec",
            f'for _ in $(seq {COMMANDS}); do "$0" {arguments}; done',
            str(program),
        ]
        quiet = subprocess.DEVNULL
        run = partial(
            subprocess.run, loop, env=weir.environment, stdin=quiet, stdout=quiet, check=True
        )
        return COMMANDS / seconds(run)


ROWS: dict[str, Callable[[Path], float]] = {
    "/bin/true, no output, 2 CPUs": partial(launch_rate, ["/bin/true"], ["--output", "none"], 2),
    "/bin/true, output kept, 64 CPUs": partial(launch_rate, ["/bin/true"], [], 64),
    "/bin/echo, output kept, 2 CPUs": partial(launch_rate, ["/bin/echo", "a line"], [], 2),
    "/bin/echo, output kept, 64 CPUs": partial(launch_rate, ["/bin/echo", "a line"], [], 64),
    "weir submit, in a shell loop": partial(command_rate, "submit --hold -- true"),
    "weir run, in a shell loop": partial(command_rate, "run -- true"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other build's binary")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    print(f"{'A second':32} {'this':>8} {'other':>8}")
    figures = {}
    for name, rate in ROWS.items():
        # Taking turns shares the machine's slow spells between the two.
        rounds = [(rate(WEIR), rate(args.other.resolve())) for _ in range(args.runs)]
        this, other = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        figures[name] = {"this": this, "other": other}
        print(f"{name:32} {this:8.0f} {other:8.0f} {this / other:6.2f}x", flush=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
