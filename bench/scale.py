"""Times the scheduler alone, and the manager with stand-in agents, at full size and at a tenth.

The last line is JSON.
"""

import argparse
import json
import statistics

from harness.clusters import (
    THIS_BUILD,
    Build,
    drive,
    group_name,
    memory_mib,
    seconds,
    with_stand_ins,
)

NODES, GROUPS, TASKS = 10_000, 1_000, 1_000_000


def core_grants_per_s(divisor: int, batch: int, runs: int, build: Build = THIS_BUILD) -> float:
    size = [
        f"--nodes={NODES // divisor}",
        f"--groups={GROUPS // divisor}",
        f"--waiting={TASKS // divisor}",
    ]
    rates = (
        drive("core", *size, f"--batch={batch}", f"--seed={seed}", build=build)["grants_per_s"]
        for seed in range(runs)
    )
    return float(statistics.median(rates))


def manager_tasks_per_s(
    divisor: int, cpus: int, tasks: int, build: Build = THIS_BUILD
) -> tuple[float, float]:
    """With the most memory that it took, in MiB."""
    groups, each = GROUPS // divisor, tasks // GROUPS
    with with_stand_ins(NODES // divisor, cpus, groups, build=build) as (weir, _):
        for group in range(groups):
            weir(
                "submit",
                "--hold",
                "--group",
                group_name(group),
                "--array",
                f"1-{each}",
                "--",
                "true",
            )
        took = seconds(lambda: (weir("release", "--all"), weir("wait", "--all")))
        if sum(job["tasks"]["succeeded"] for job in weir.json("jobs")) != groups * each:
            raise RuntimeError("not every task ran")
        return groups * each / took, memory_mib(weir.pid, "VmHWM")


def measure(runs: int, batch: int = 1000, cpus: int = 4, tasks: int = TASKS) -> dict[str, float]:
    # At the same rate of turnover, a tenth of the tasks end between ticks on a tenth of the
    # cluster.
    core, small_core = (
        core_grants_per_s(divisor, batch // divisor or 1, runs) for divisor in (1, 10)
    )
    (manager, memory), (small_manager, _) = (
        statistics.median_low(manager_tasks_per_s(divisor, cpus, tasks) for _ in range(runs))
        for divisor in (1, 10)
    )
    return {
        "core_grants_per_s": round(core),
        "manager_tasks_per_s": round(manager),
        "tenfold_cost": round(small_core / core, 2),
        "tenfold_cost_at_equal_batch": round(core_grants_per_s(10, batch, runs) / core, 2),
        "manager_tenfold_cost": round(small_manager / manager, 2),
        "manager_peak_mib": round(memory),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument(
        "--batch", type=int, default=1000, help="tasks that end between ticks, at full size"
    )
    parser.add_argument("--cpus", type=int, default=4, help="of each stand-in agent")
    parser.add_argument(
        "--tasks", type=int, default=TASKS, help="that the manager runs at full size"
    )
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
