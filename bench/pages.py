"""Times the dashboard and `weir usage` on a large cluster, and what they cost scheduling."""

import argparse
import http.client
import json
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from harness.clusters import DRIVERS, Weir, group_name, seconds, with_stand_ins

USERS = ["ana", "ben", "cy", "dee", "eve"]
PAGES = [
    *("", "?group=d0/l3", "?over=30d", "jobs", "jobs?state=failed", "jobs?search=nothing-like-it"),
    *(
        "jobs?user=nobody",
        "jobs?group=d1/l2/t3&search=train",
        "jobs/5",
        "nodes",
        "nodes?search=n99",
        "what-if",
    ),
    *("usage", "usage?by=user&since=400d", "usage?by=job", "usage?by=job&since=350d&until=349d"),
]
COMMANDS = ["", "--by user --since 200d --until 100d", "--by job", "--since 400d --csv"]


def browser(weir: Weir) -> Callable[[str], bytes]:
    link = urlsplit(weir("ui").strip())
    entry = http.client.HTTPConnection(link.netloc)
    entry.request("GET", f"{link.path}?{link.query}")
    headers = entry.getresponse().headers

    def get(page: str) -> bytes:
        connection = http.client.HTTPConnection(link.netloc)
        connection.request(
            "GET",
            headers["location"] + page,
            headers={"cookie": headers["set-cookie"].split(";")[0]},
        )
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{page}: {response.read()!r}")
        return response.read()

    return get


def milliseconds(work: Callable[[], object], times: int = 5) -> float:
    return round(statistics.median(seconds(work) for _ in range(times)) * 1000, 1)


def probe(weir: Weir) -> dict[str, float]:
    """A task, from submission to its end."""
    took = [
        seconds(
            lambda: weir("wait", weir("submit", "--cpus=0", "--resource=probe=1", "true").strip())
        )
        for _ in range(300)
    ]
    return {
        "median_ms": round(statistics.median(took) * 1000, 1),
        "longest_ms": round(max(took) * 1000, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--groups", type=int, default=200)
    parser.add_argument(
        "--stay", type=float, default=0, help="seconds to keep the cluster, for a look"
    )
    options = parser.parse_args()
    groups, policy = (
        [group_name(group) for group in range(options.groups)],
        f"policy.admins = {json.dumps(USERS)}\n",
    )
    with with_stand_ins(options.nodes, 32, options.groups, policy, gpus=4) as (weir, _):
        tokens = [f"--token={weir.json('token', 'issue', user)['token']}" for user in USERS]
        fill = [
            str(DRIVERS),
            "history",
            f"--jobs={options.jobs}",
            *tokens,
            *(f"--group={name}" for name in groups),
        ]
        print(f"history made in {seconds(lambda: subprocess.check_call(fill)):.0f} s", flush=True)
        for number, group in enumerate(groups):
            weir(
                "submit",
                "--group",
                group,
                "--array",
                f"1-{10 + number}",
                "--gpus=1",
                "--mem=8G",
                "sleep",
            )
            last = weir(
                "submit", "--group", group, "--array", f"1-{20 + 4 * number}", "--mem=2G", "sleep"
            ).strip()
        time.sleep(10)
        get = browser(weir)
        pages = {page or ".": milliseconds(partial(get, page)) for page in [*PAGES, f"jobs/{last}"]}
        commands = {
            f"weir usage {line}": milliseconds(partial(weir, "usage", *line.split()))
            for line in COMMANDS
        }
        answers = {**pages, **commands, "weir metrics": milliseconds(partial(weir, "metrics"))}
        for name, took in answers.items():
            print(f"{took:8} ms  {name}")
        alone, is_done = probe(weir), threading.Event()

        def browse() -> None:
            while not is_done.is_set():
                for page in PAGES:
                    get(page)

        (reader := threading.Thread(target=browse)).start()
        beside = probe(weir)
        is_done.set()
        reader.join()
        print(
            json.dumps(
                {
                    "slowest_ms": max(answers.values()),
                    "task_alone": alone,
                    "task_beside_pages": beside,
                }
            ),
            flush=True,
        )
        if options.stay:
            print(f"WEIR_HOME={weir.home}", flush=True)
            time.sleep(options.stay)


if __name__ == "__main__":
    main()
