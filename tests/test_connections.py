"""What waiting costs in connections, and who is refused when they run short (R10)."""

import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.fixtures import WEIR, Fleet, skip_without
from harness.hosts import USERS, eventually

# As the given uid, it opens many waits for a job at once, and prints when it has sent them. At the
# end of its input it prints how they were answered.
WAITER = r"""
import collections, json, os, resource, socket, sys

uid, count, job = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
os.setuid(uid)
body = json.dumps({"jobs": {"ids": [job]}}).encode()
head = b"POST /v1/jobs/wait HTTP/1.1\r\nhost: weir\r\ncontent-length: %d\r\n\r\n" % len(body)
streams = [socket.socket(socket.AF_UNIX) for _ in range(count)]
for stream in streams:
    stream.connect("\0weir/machine")
    try:
        stream.sendall(head + body)
    except BrokenPipeError:
        pass
print(flush=True)
sys.stdin.read()
print(json.dumps(collections.Counter(stream.recv(12)[9:].decode() for stream in streams)))
"""


@contextlib.contextmanager
def many_waits(host, user, count, job):
    """Gives a counter, which has the statuses of the answers once the block is left."""
    command = host.command(sys.executable, "-c", WAITER, USERS[user] + host.number, count, job)
    statuses = collections.Counter()
    waiter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        waiter.stdout.readline()
        yield statuses
        statuses.update(json.loads(waiter.communicate(timeout=60)[0]))
    finally:
        waiter.kill()


def connections(pid):
    """How many of a process's sockets are connected to a cluster's."""
    table = subprocess.run(
        ["ss", "--unix", "--processes"], capture_output=True, text=True, check=True
    ).stdout
    rows = [row.split() for row in table.splitlines()[1:]]
    served = {row[5] for row in rows if row[4].endswith("weir.sock")}
    return sum(row[7] in served and f"pid={pid}," in row[-1] for row in rows)


@pytest.mark.parametrize("command", ["weir run", "srun"])
def test_a_command_that_waits_for_room_has_one_connection(lab, slurm, command):
    cluster = lab.up(1)
    blocker = cluster.submit(["sleep", "600"])
    Path("input").write_text("hello\n")
    waiting = lab.spawn(["sh", "-c", f"exec {command} cat < input"])
    eventually(lambda: len(cluster.jobs()) == 2)
    # Each of these calls gives the command time to open more.
    for _ in range(5):
        lab.weir("why", blocker + 1)
    assert connections(waiting.pid) == 1
    cluster.cancel(blocker)
    assert waiting.communicate(timeout=30)[0].endswith("hello\n") and waiting.returncode == 0


@pytest.mark.parametrize("role", ["manager", "agent"])
def test_users_at_the_limit_on_open_files_can_cancel_and_leave_room_for_others(site, role):
    fleet = Fleet(site, 1)
    host = fleet.manager if role == "manager" else fleet.nodes[0]
    host.run("prlimit", "--pid", host.pid(role), "--nofile=512:512")
    job = host.weir("submit", "--hold", "true", user="ana").strip()
    briefly = ["timeout", 15, site.program]
    with many_waits(host, "ana", 600, job) as of_ana:
        assert host.run(*briefly, "run", "echo", "served", user="ben") == "served\n"
        with many_waits(host, "ben", 600, job) as of_ben:
            assert host.run(*briefly, "run", "echo", "served") == "served\n"
            for user in USERS:
                assert "held" in host.run(*briefly, "jobs", user=user)
            host.run(*briefly, "cancel", job, user="ana")
    assert set(of_ana) == set(of_ben) == {"200", "429"}
    assert of_ana["200"] > (350 if role == "manager" else 175)
    log = (host.home / ("agent.log" if role == "agent" else "weir.log")).read_text()
    assert (
        log.count("a user is at the bound on connections") in (2, 3, 4)
        and "open_files_limit=512" in log
    )


def test_a_burst_through_a_node_is_not_dropped(site):
    fleet = Fleet(site, 1)
    (node,) = fleet.nodes
    job = node.weir("submit", "--hold", "true", user="ana").strip()
    # The whole burst then reaches the manager at one moment.
    os.kill(fleet.manager.pid("manager"), signal.SIGSTOP)
    with many_waits(node, "ana", 1200, job) as statuses:
        os.kill(fleet.manager.pid("manager"), signal.SIGCONT)
        node.weir("submit", "--hold", "true", user="ben")
        node.weir("cancel", job)
    assert statuses == {"200": 1200}


def test_commands_say_that_the_manager_is_stopped_and_only_runs_wait_on(lab):
    lab.up()
    run = lab.spawn(
        [WEIR, "run", "sh", "-c", "touch began; until [ -e go ]; do sleep 0.05; done; echo done"]
    )
    eventually(Path("began").exists)
    pid = int(Path("home/weir.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        python = [sys.executable, "-c", "import weir_cluster; weir_cluster.Cluster().jobs()"]
        commands = [lab.spawn(command) for command in ([WEIR, "jobs"], [WEIR, "down"], python)]
        for command in commands:
            said = command.communicate(timeout=30)[0]
            assert (
                command.returncode == 1
                and f"process {pid} is stopped" in said
                and "kill -CONT" in said
            )
    finally:
        os.kill(pid, signal.SIGCONT)
    Path("go").touch()
    assert run.communicate(timeout=30)[0].endswith("done\n") and run.returncode == 0


def test_only_inside_a_task_does_a_run_outlast_a_long_outage(lab):
    skip_without("faketime", shutil.which("faketime"))
    lab.up()
    Path("clock").write_text("+0")
    # The wrapper's own offset would hide that of the file.
    faked = ["faketime", "-f", "+0", "env", "-u", "FAKETIME", "FAKETIME_NO_CACHE=1"]
    faked.append(f"FAKETIME_TIMESTAMP_FILE={lab.folder}/clock")
    task = ["env", "-i", "sh", "-c", "echo began; until [ -e go ]; do sleep 0.05; done; echo done"]
    inside, outside = (
        lab.spawn([*faked, *job, WEIR, "run", *task]) for job in (["WEIR_JOB=9"], [])
    )
    for run in (inside, outside):
        assert run.stdout.readline() == "began\n"
    lab.crash()
    for run in (inside, outside):
        assert "trying again" in run.stdout.readline()
    Path("later").write_text("+10m")
    os.replace("later", "clock")
    assert outside.wait(30) == 1
    lab.weir("up", "--detach")
    Path("go").touch()
    assert inside.communicate(timeout=30)[0].endswith("done\n") and inside.returncode == 0


def test_a_run_notices_a_manager_that_lost_power_and_is_back(site):
    fleet = Fleet(site, 1)
    manager, node = fleet.manager, fleet.nodes[0]
    script = "echo began; until [ -e go ]; do sleep 0.05; done; echo done"
    with subprocess.Popen(
        node.command(site.program, "run", "sh", "-c", script), stdout=subprocess.PIPE
    ) as run:
        try:
            assert run.stdout.readline() == b"began\n"
            manager.plug(False)
            manager.kill("manager")
            # Its kernel forgets the connections, and nobody has heard of that.
            manager.run("ss", "--kill", "--tcp", "state", "connected")
            skip_without(
                "a kernel that can destroy sockets",
                not manager.run("ss", "-Ht", "state", "connected"),
            )
            manager.plug(True)
            manager.weir("manager", "--detach")
            fleet.touch("go")
            assert run.communicate(timeout=40)[0] == b"done\n" and run.returncode == 0
        finally:
            run.kill()


def test_commands_work_with_a_manager_of_the_last_release(lab, slurm, released):
    subprocess.run([released, "up", "--detach", "--cpus", "2"], check=True)
    assert slurm("echo hello | weir run cat") == "hello"
    slurm("weir submit true && weir wait --all && weir down")
