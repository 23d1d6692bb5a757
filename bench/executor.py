"""Times calls through Weir's executor, Dask's local cluster and ProcessPoolExecutor, in turn.

Each has the same number of warm worker processes. The last line is JSON.
"""

import argparse
import contextlib
import json
import logging
import os
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import distributed

import weir_cluster

TARGET = Path(__file__).resolve().parent.parent / "target"
MEGABYTE = 1_000_000
# Runs a function on each argument, and returns all the results.
Runner = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def echo(value: Any) -> Any:
    return value


def through(pool: Executor) -> Runner:
    return lambda function, values: [
        future.result() for future in [pool.submit(function, value) for value in values]
    ]


@contextlib.contextmanager
def weir(workers: int) -> Iterator[Runner]:
    # Not in /tmp, which may be memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="weir-bench-", dir=TARGET) as home:

        def command(*arguments: str) -> None:
            environment = {**os.environ, "WEIR_HOME": home}
            subprocess.run(
                [TARGET / "release/weir", *arguments],
                env=environment,
                capture_output=True,
                check=True,
            )

        command("up", "--detach", "--cpus", str(workers))
        try:
            with weir_cluster.Executor(workers, cluster=weir_cluster.Cluster(home)) as pool:
                yield through(pool)
        finally:
            command("down", "--cancel")


@contextlib.contextmanager
def dask(workers: int) -> Iterator[Runner]:
    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        distributed.LocalCluster(n_workers=workers, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        # Its fastest way: one map and one gather, with no hashing of the arguments.
        yield lambda function, values: client.gather(client.map(function, values, pure=False))


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[Runner]:
    with ProcessPoolExecutor(workers) as pool:
        yield through(pool)


def rate(run: Runner, values: Sequence[Any], at_once: int) -> float:
    start = time.perf_counter()
    results = [
        result
        for first in range(0, len(values), at_once)
        for result in run(echo, values[first : first + at_once])
    ]
    seconds = time.perf_counter() - start
    if results != list(values):
        raise RuntimeError("the results are wrong")
    return len(values) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--calls", type=int, default=10_000, help="tiny ones; the other rows have a twentieth"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sending large graph")

    few = args.calls // 20
    large = [os.urandom(MEGABYTE) for _ in range(few)]
    rows: dict[str, tuple[Sequence[Any], int]] = {
        "tiny": (range(args.calls), args.calls),
        "tiny, one at a time": (range(few), 1),
        "1 MB each way": (large, few),
        "1 MB, ten at a time": (large, 10),
    }
    pools = {"weir": weir, "dask": dask, "process_pool": process_pool}
    rates: dict[tuple[str, str], list[float]] = {(row, pool): [] for row in rows for pool in pools}
    for _ in range(args.runs):
        for name, pool in pools.items():
            with pool(args.workers) as run:
                run(time.sleep, [0.5] * 2 * args.workers)
                for row, (values, at_once) in rows.items():
                    rates[row, name].append(rate(run, values, at_once))

    print(
        f"{'calls a second':20} {'Weir':>7} {'Dask':>7} {'ratio':>6} "
        f"{'ProcessPool':>11} {'ratio':>6}"
    )
    results = {row: {pool: statistics.median(rates[row, pool]) for pool in pools} for row in rows}
    for row, medians in results.items():
        ours, theirs, local = medians.values()
        print(
            f"{row:20} {ours:7.0f} {theirs:7.0f} {ours / theirs:6.1f} "
            f"{local:11.0f} {ours / local:6.1f}"
        )
    print(
        json.dumps(
            {"calls": args.calls, "workers": args.workers, "runs": args.runs, "rows": results}
        )
    )


if __name__ == "__main__":
    main()
