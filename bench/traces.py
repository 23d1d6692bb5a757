"""Replays workload logs under Weir and EASY, at several machine sizes, and times a tenfold replay.

The logs are those that docs/performance.md lists, in one folder. The last line is JSON.
"""

import argparse
import gzip
import json
import subprocess
import tempfile
import time
from pathlib import Path

from harness.clusters import WEIR

LARGEST = "RICC-2010-2.swf.gz"
# The real machine's size comes first.
SIZES = {
    "KTH-SP2.swf.gz": [100, 85, 72],
    "NASA-iPSC-1993-3.1-cln.swf.gz": [128, 96, 64, 48],
    "LLNL-Atlas-2006-2.1-cln.swf.gz": [9216, 8192, 6144, 4608],
    LARGEST: [8192, 7168],
    "xdmod-pozidriv.log.gz": [1159, 800, 400],
}


def simulate(trace: Path, *options: str) -> dict[str, float]:
    start = time.perf_counter()
    done = subprocess.run(
        [WEIR, "simulate", trace, "--json", *options], capture_output=True, check=True
    )
    return {**json.loads(done.stdout), "seconds": time.perf_counter() - start}


def repeat(trace: Path, times: int, to: Path) -> None:
    """Writes an SWF log that plays the trace again and again, each after the last has drained."""
    lines = gzip.decompress(trace.read_bytes()).decode(errors="replace").splitlines()
    rows = [line.split() for line in lines if line.strip() and not line.startswith(";")]
    period = 2 * max(int(row[1]) for row in rows)
    with to.open("w") as out:
        out.writelines(f"{line}\n" for line in lines if line.startswith(";"))
        for round_ in range(times):
            for number, row in enumerate(rows, round_ * len(rows) + 1):
                print(number, int(row[1]) + round_ * period, *row[2:], file=out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    print(f"{'':14} {'':>5} {'mean slowdown':>25} {'longest wait, hours':>25}")
    print(f"{'log':14} {'CPUs':>5}" + f" {'Weir':>9}{'EASY':>9}{'ratio':>7}" * 2)
    rows = []
    for name, sizes in SIZES.items():
        for cpus in sizes:
            weir, easy = (
                simulate(folder / name, "--cpus", str(cpus), "--policy", p)
                for p in ("weir", "easy")
            )
            line = f"{name.split('-')[0]:14} {cpus:5}"
            for key, unit in (("mean_slowdown", 1), ("max_wait", 3600)):
                line += (
                    f" {weir[key] / unit:9.2f}{easy[key] / unit:9.2f}{weir[key] / easy[key]:7.2f}"
                )
            print(line, flush=True)
            rows.append({"log": name, "cpus": cpus, "weir": weir, "easy": easy})

    timings = {}
    with tempfile.TemporaryDirectory() as scratch:
        for times in (1, 10):
            repeat(folder / LARGEST, times, Path(scratch) / "repeated.swf")
            summary = simulate(Path(scratch) / "repeated.swf")
            timings[times] = summary["seconds"]
            print(f"{summary['jobs']:9} jobs replay in {summary['seconds']:.1f} s", flush=True)
    print(
        json.dumps({"replay_s": timings[1], "tenfold_cost": timings[10] / timings[1], "rows": rows})
    )


if __name__ == "__main__":
    main()
