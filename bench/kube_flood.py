"""One namespace floods a Kubernetes cluster, and two more arrive later: with Weir, and without.

Each pod is removed some seconds after it is bound. The last line is JSON.
"""

import argparse
import heapq
import json
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.clusters import WEIR
from harness.control_plane import ControlPlane, control_plane, pod
from harness.hosts import eventually

FIRST, LATER = "flood", ("second", "third")
CPUS_OF_A_NODE = 3


class Kubelets:
    """Counts what is bound, and ends each pod when its time is up."""

    def __init__(self, plane: ControlPlane, seconds: float | None) -> None:
        self.plane, self.seconds, self.last_bound_at = plane, seconds, 0.0
        self.created, self.bound, self.running = Counter[str](), Counter[str](), Counter[str]()
        self.endings, self.lock = list[tuple[float, str, str]](), threading.Lock()
        for work in (self.follow, self.end_pods, self.end_pods, self.end_pods):
            threading.Thread(target=work, daemon=True).start()

    def follow(self) -> None:
        seen, dice = set(), random.Random(1)
        while "api" in self.plane.processes:
            for event in self.plane.watch("pods"):
                key = (
                    namespace := event["object"]["metadata"]["namespace"],
                    event["object"]["metadata"]["name"],
                )
                if event["type"] == "DELETED":
                    self.running[namespace] -= 1
                elif event["object"]["spec"].get("nodeName") and key not in seen:
                    seen.add(key)
                    self.bound[namespace] += 1
                    self.running[namespace] += 1
                    self.last_bound_at = time.monotonic()
                    with self.lock:
                        if self.seconds:
                            heapq.heappush(
                                self.endings,
                                (time.monotonic() + self.seconds * dice.uniform(0.5, 1.5), *key),
                            )

    def end_pods(self) -> None:
        while "api" in self.plane.processes:
            with self.lock:
                due = (
                    heapq.heappop(self.endings)
                    if self.endings and self.endings[0][0] < time.monotonic()
                    else None
                )
            if due:
                self.plane.works(partial(self.plane.remove_pod, due[1], due[2]))
            else:
                time.sleep(0.01)

    def create(self, namespace: str, count: int, cpu: str) -> None:
        def one(number: int) -> None:
            self.plane.call("POST", f"namespaces/{namespace}/pods", pod(f"p{number}", cpu))
            self.created[namespace] += 1

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(one, range(count)))


def run(args: argparse.Namespace, has_weir: bool, all_fit: bool) -> tuple[float, list[float]]:
    """Pods bound a second, and how far from equal the settled shares were each second."""
    with control_plane() as plane:
        for number in range(args.nodes):
            plane.add_node(f"n{number}", CPUS_OF_A_NODE)
        if has_weir:
            plane.install_weir()
            plane.start_weir(WEIR)
        for namespace in (FIRST, *LATER):
            plane.add_namespace(namespace, has_weir)
        kubelets, began, errors = (
            Kubelets(plane, None if all_fit else args.seconds),
            time.monotonic(),
            [],
        )
        kubelets.create(FIRST, args.pods, "10m" if all_fit else "1")
        if not all_fit:
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(lambda name: kubelets.create(name, args.later_pods, "1"), LATER))
            # By then every pod that ran before they were all there has ended.
            time.sleep(args.seconds * 1.5)
            while all(
                kubelets.created[name] - kubelets.bound[name] > 50 for name in kubelets.created
            ):
                running = [kubelets.running[name] for name in kubelets.created]
                errors.append(max(abs(own / sum(running) - 1 / 3) for own in running))
                time.sleep(1)
        eventually(lambda: kubelets.bound == kubelets.created, 1200)
        rate = kubelets.bound.total() / (kubelets.last_bound_at - began)
    print(
        f"{'weir' if has_weir else 'plain'}: {rate:.0f} a second, {len(errors)} samples",
        file=sys.stderr,
        flush=True,
    )
    return rate, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--pods", type=int, default=5000)
    parser.add_argument("--later-pods", type=int, default=1500, help="of each later namespace")
    parser.add_argument(
        "--seconds", type=float, default=10, help="how long a pod runs, give or take half"
    )
    args = parser.parse_args()
    (rate, errors), (plain_rate, plain_errors) = (
        run(args, has_weir, False) for has_weir in (True, False)
    )
    (open_rate, _), (plain_open_rate, _) = (run(args, has_weir, True) for has_weir in (True, False))
    figures = {
        "largest_share_error": round(max(errors), 4),
        "rate_over_plain": round(rate / plain_rate, 2),
        "samples": len(errors),
        "pods_per_s": [round(rate, 1), round(plain_rate, 1)],
        "plain_mean_share_error": round(statistics.mean(plain_errors), 2) if plain_errors else None,
        "rate_over_plain_when_all_fit": round(open_rate / plain_open_rate, 2),
        "pods_per_s_when_all_fit": [round(open_rate), round(plain_open_rate)],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
