"""Failover's cost: the launch rate on etcd against SQLite alone, and etcd's size after many
tasks.

Three members, two managers and the agent all share this machine. It needs root.
"""

import argparse
import json
import statistics
import subprocess
import time
from functools import partial

from harness.clusters import DRIVERS, TARGET, WEIR, seconds
from harness.hosts import Host, open_site
from harness.replicated import Etcd, start_managers


def run(host: Host, tasks: int, *options: object) -> None:
    host.weir("wait", host.weir("submit", f"--array=1-{tasks}", *options, "--", "true").strip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--millions", type=int, default=4)
    args = parser.parse_args()
    # Not in /tmp, which may be memory, where a sync costs nothing.
    with open_site(WEIR, TARGET) as site:
        etcd, alone, managers = Etcd(site), site.add("alone"), [site.add("m1"), site.add("m2")]
        etcd.await_health()
        tokens = [alone.weir("manager", "--detach").split()[-1], start_managers(managers, etcd)]
        for number, token in enumerate(tokens):
            site.add(f"real{number}").weir("agent", "--join", token, "--detach")
        took = [
            [seconds(partial(run, host, args.tasks)) for host in (alone, managers[0])]
            for _ in range(args.runs)
        ]
        on_sqlite, on_etcd = (
            args.tasks / statistics.median(times) for times in zip(*took, strict=True)
        )
        one = [[seconds(partial(run, host, 1)) for host in (alone, managers[0])] for _ in range(50)]
        stand_ins = site.add("stand-ins").command(
            DRIVERS, "agents", f"--join={tokens[1]}", "--nodes=100", "--cpus=8"
        )
        sizes = []
        with subprocess.Popen(stand_ins, stdout=subprocess.PIPE) as agents:
            try:
                assert agents.stdout and agents.stdout.readline()
                managers[0].weir("node", "drain", "real1")
                for _ in range(args.millions):
                    run(managers[0], 1_000_000)
                    time.sleep(1)
                    sizes.append(round(max(member["dbSize"] for member in etcd.statuses()) / 2**20))
            finally:
                agents.kill()
        logs = "".join((host.home / "weir.log").read_text() for host in managers)
    figures = {
        "sqlite_tasks_per_s": round(on_sqlite),
        "etcd_tasks_per_s": round(on_etcd),
        "rate_over_sqlite": round(on_etcd / on_sqlite, 2),
        "one_task_ms": [
            round(statistics.median(times) * 1000, 1) for times in zip(*one, strict=True)
        ],
        "etcd_mib_after_each_million": sizes,
        "takeovers": logs.count("no longer leads"),
        "snapshots": logs.count("fetching a snapshot"),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
