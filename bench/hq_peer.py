"""HyperQueue, driven through its Python API: server, workers and client are separate processes, as
with `hq`.

It keeps no journal, because that API cannot turn one on.
"""

import inspect
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hyperqueue import Client, Job

from harness.clusters import memory_mib, seconds

# A million with commands of this length are more than it takes in one message.
TASKS_IN_A_MESSAGE = 250_000

# A worker forks for every task, so its host loads only the native module and stays small. The API
# adds a worker only to a server of the same process, so the host starts an idle one and then points
# at the real one.
HOST = """
import posix, sys
package, own, server, cpus = sys.argv[1:]
sys.path.insert(0, package)
import hyperqueue
cluster = hyperqueue.cluster_start(own)
if int(cpus):
    posix.remove(own + "/hq-current")
    posix.symlink(server + "/hq-current", own + "/hq-current")
    cluster.add_worker(int(cpus))
print("ready", flush=True)
sys.stdin.read()
posix._exit(0)
"""


@contextmanager
def host(own: Path, server: Path, cpus: int) -> Iterator[int]:
    package = Path(inspect.getfile(Client)).parent
    command = [sys.executable, "-I", "-S", "-c", HOST, *map(str, (package, own, server, cpus))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        if child.stdout is None or b"ready\n" not in child.stdout:
            raise RuntimeError("HyperQueue did not start")
        yield child.pid


def wait(client: Client, job_id: int, poll_seconds: float) -> None:
    """The API's own wait sleeps 1 s between polls, so this leaves it after each one."""

    def check(jobs: dict[int, dict[str, int]]) -> None:
        if not all(job["completed"] for job in jobs.values()):
            raise BlockingIOError

    while True:
        with suppress(BlockingIOError):
            if client.connection.wait_for_jobs([job_id], check):
                raise RuntimeError("a task failed")
            return
        time.sleep(poll_seconds)


@contextmanager
def started(cpus: int, workers: int = 1) -> Iterator[tuple[Client, Path, int]]:
    """With its folder, and the pid of its server."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hq-bench-")))
        server = folder / "server"
        pid = stack.enter_context(host(server, server, 0))
        for number in range(workers):
            stack.enter_context(host(folder / f"worker{number}", server, cpus // workers))
        yield Client(server), folder, pid


def describe(
    client: Client, folder: Path, commands: Iterable[list[str]], keep_output: bool = False
) -> object:
    """This is Python's work and not HyperQueue's, so it stays off the clock."""
    job = Job(default_workdir=folder)
    for command in commands:
        job.program(command, **({} if keep_output else {"stdout": None, "stderr": None}))
    return job._build(client)


def seconds_to_run(
    command: list[str], tasks: int, cpus: int, keep_output: bool, workers: int
) -> float:
    with started(cpus, workers) as (client, folder, _):
        job = describe(client, folder, [command] * tasks, keep_output)
        return seconds(lambda: wait(client, client.connection.submit_job(job), 0.02))


@contextmanager
def one_task() -> Iterator[Callable[[], object]]:
    with started(2) as (client, folder, _):
        job = describe(client, folder, [["/bin/true"]])
        yield lambda: wait(client, client.connection.submit_job(job), 0.0002)


def hold(commands: list[list[str]]) -> tuple[float, float]:
    """The seconds that submitting takes, and the server's MiB once it has the tasks.

    It has no worker.
    """
    with started(0, workers=0) as (client, folder, pid):
        parts = range(0, len(commands), TASKS_IN_A_MESSAGE)
        jobs = [
            describe(client, folder, commands[first : first + TASKS_IN_A_MESSAGE])
            for first in parts
        ]
        took = seconds(lambda: [client.connection.submit_job(job) for job in jobs])
        time.sleep(1)
        return took, memory_mib(pid)
