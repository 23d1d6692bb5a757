"""Joining, draining and removing nodes, and work that spans them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness.fixtures import Fleet, refused
from harness.hosts import eventually

UNTIL_GO = "while [ ! -e go ]; do sleep 0.02; done"


def test_joining_is_one_command_and_the_token_does_not_stay_in_sight(site):
    fleet = Fleet(site, 0)
    assert fleet.line.split()[:3] == ["weir", "agent", "--join"]
    n1, twin = site.add("n1"), site.add("twin")
    agent = subprocess.Popen(
        n1.command(site.program, *fleet.line.split()[1:], "--cpus", 3), stderr=subprocess.DEVNULL
    )
    eventually(lambda: fleet.states() == {"n1": "up"})
    assert fleet.token not in Path(f"/proc/{n1.pid('agent')}/cmdline").read_text()
    n1.weir("down")
    assert agent.wait(10) == 0 and "its agent is not running" in refused(n1, "submit", "true")
    n1.weir("agent", "--join", fleet.token, "--detach")
    assert "already a node" in refused(twin, "agent", "--join", fleet.token, "--name", "n1")
    twin.run("hostname", "n1")
    fleet.join(twin, "--cpus", 1)
    fleet.join(fleet.manager, "--cpus", 2)
    assert {node["name"]: node["resources"]["cpu"] for node in fleet.cluster.nodes()} == {
        "n1": 3,
        "n1-2": 1,
        "manager": 2,
    }
    n1.run("mount", "-t", "tmpfs", "tmpfs", fleet.manager.inner_home)
    assert "another machine" in refused(n1, "down", user="root")


def test_an_agent_of_another_protocol_is_told_why_not(site):
    fleet = Fleet(site, 0)
    headers = [
        "connection: upgrade",
        "upgrade: websocket",
        "sec-websocket-version: 13",
        "sec-websocket-key: a2V5",
        "weir-protocol: 99",
    ]
    answer = fleet.manager.run(
        "curl",
        "-s",
        "--unix-socket",
        "manager/weir.sock",
        *(f"-H{header}" for header in headers),
        "http://weir/v1/agent",
    )
    assert "speaks protocol 99" in json.loads(answer)["message"]


def test_a_drained_node_finishes_its_tasks_and_gets_no_more_until_resumed(site):
    fleet = Fleet(site, 1)
    running = fleet.submit(f"echo >> began; {UNTIL_GO}")
    eventually(lambda: fleet.lines("began"))
    assert "drain" in refused(fleet.manager, "node", "remove", "n1") and "drain" in refused(
        fleet.nodes[0], "down"
    )
    fleet.manager.weir("node", "drain", "n1", "--reason", "new fan")
    waiting = fleet.submit("true")
    assert fleet.states() == {"n1": "draining"} and fleet.cluster.status()["capacity"] == {}
    fleet.manager.kill("manager")
    fleet.manager.weir("manager", "--detach")
    fleet.touch("go")
    assert (
        fleet.cluster.wait(running).succeeded
        and fleet.cluster.job(waiting).reason.code == "nodes_down"
    )
    assert "drained" in (shown := fleet.manager.weir("nodes")) and "new fan" in shown
    fleet.manager.weir("node", "resume", "n1")
    assert fleet.cluster.wait(waiting).succeeded


def test_removing_a_dead_node_ends_its_tasks_and_frees_its_name(site):
    fleet = Fleet(site, 1, 'policy = { lease = "1s", grace = "0s" }')
    (n1,) = fleet.nodes
    plain, retried = (
        fleet.submit(f"echo $WEIR_NODE >> began; seq 9999; {UNTIL_GO}", retries=n) for n in (0, 1)
    )
    eventually(lambda: len(fleet.lines("began")) == 2)
    n1.kill("agent")
    eventually(lambda: fleet.states() == {"n1": "down"})
    assert "weir node remove n1" in fleet.manager.weir("why", plain)
    fleet.manager.weir("node", "remove", "n1")
    assert fleet.cluster.wait(plain, timeout=1).reason.code == "lost" and fleet.states() == {}
    fleet.join(site.add("n2"))
    eventually(lambda: fleet.lines("began")[2:] == ["n2"])
    assert "sh" in n1.processes().values() and "has been removed" in refused(
        n1, "agent", "--detach"
    )
    eventually(lambda: not n1.processes())
    fleet.touch("go")
    assert fleet.cluster.wait(retried).succeeded and "9999" in fleet.cluster.logs(retried)
    fleet.join(n1)
    assert fleet.states() == {"n1": "up", "n2": "up"}


def test_a_gang_meets_across_nodes(site):
    fleet = Fleet(site, 3, offers=("--cpus", 1))
    script = """
import os, socket, time
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    server = socket.create_server(("", place[1]))
    print(len({server.accept()[1][0] for _ in range(2)}))
else:
    while socket.socket().connect_ex(place):
        time.sleep(0.05)
"""
    assert (
        fleet.manager.weir("run", "--gang", 3, "--time", "20s", sys.executable, "-c", script)
        == "2\n"
    )


def test_a_gang_is_given_a_port_that_is_free_on_its_node(site):
    fleet = Fleet(site, 0)
    node = site.add("n1")
    # Only every tenth port is left, so five gangs would not find them by chance.
    script = """
import resource, signal, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (12_000, 12_000))
servers = [socket.create_server(("", port)) for port in range(20_000, 32_000) if port % 10]
print("listening", flush=True)
signal.pause()
"""
    squatter = subprocess.Popen(node.command(sys.executable, "-c", script), stdout=subprocess.PIPE)
    assert squatter.stdout and squatter.stdout.readline()
    fleet.join(node, "--cpus", 2)
    for _ in range(5):
        assert (
            int(fleet.manager.weir("run", "--gang", 2, "printenv", "MASTER_PORT").split()[0]) % 10
            == 0
        )


def test_an_executor_has_workers_on_every_node_and_lets_no_stranger_in(site):
    fleet = Fleet(site, 3, offers=("--cpus", 1))
    script = """
import os, socket, ssl, subprocess, time, weir_cluster
def meet(data):
    open(f"here.{socket.gethostname()}", "w")
    while sum(name.startswith("here.") for name in os.listdir()) < 3:
        time.sleep(0.01)
    return socket.gethostname(), len(data)
with weir_cluster.Executor() as pool:
    print(sorted(pool.map(meet, [bytes(5_000_000)] * 3)), sum(pool.map(abs, range(2000))))
    listening = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True).stdout
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    port = listening.split()[3].split(":")[-1]
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 10)) as stranger:
        try:
            print(stranger.recv(1) == b"")
        except (ssl.SSLError, ConnectionError):
            print(True)
"""
    done = fleet.nodes[0].attempt(sys.executable, "-c", script)
    assert (done.stdout, done.stderr) == (
        f"{[(f'n{n}', 5_000_000) for n in (1, 2, 3)]} 1999000\nTrue\n",
        "",
    )
    assert fleet.cluster.job(1).tasks["succeeded"] == 3


def test_nothing_is_reclaimed_while_nodes_report_in_after_a_restart(site):
    fleet = Fleet(site, 2, 'policy.reclaim_after = "0s"')
    jobs = [
        fleet.submit(
            f"echo $WEIR_ATTEMPT >> began; {UNTIL_GO}",
            array="1-4",
            group=group,
            preemptible=True,
            labels={"is": node},
        )
        for group, node in (("a", "n1"), ("b", "n2"))
    ]
    eventually(lambda: len(fleet.lines("began")) == 4)
    fleet.manager.kill("manager")
    fleet.nodes[1].plug(False)
    fleet.manager.weir("manager", "--detach")
    eventually(lambda: fleet.states()["n1"] == "up")
    late = fleet.submit("true", group="c")
    assert fleet.cluster.job(late).reason.code == "no_room" and fleet.lines("began") == ["1"] * 4
    fleet.nodes[1].plug(True)
    assert fleet.cluster.wait(late, timeout=20).succeeded
    fleet.cluster.cancel(*jobs)


def test_a_node_whose_token_was_revoked_joins_again_with_its_tasks_and_output(site):
    fleet = Fleet(site, 1)
    job = fleet.submit(f"seq 9999; echo >> began; {UNTIL_GO}")
    eventually(lambda: fleet.lines("began"))
    fleet.manager.weir(
        "token", "revoke", next(t["id"] for t in fleet.json("token", "list") if t["node"])
    )
    eventually(lambda: "weir" not in fleet.nodes[0].processes().values())
    fleet.join(fleet.nodes[0])
    fleet.touch("go")
    assert fleet.cluster.wait(job).succeeded and fleet.cluster.logs(job).endswith("9999\n")
    assert fleet.states() == {"n1": "up"}


def test_a_copy_of_a_node_is_kept_out_and_repeats_nothing(site):
    fleet = Fleet(site, 1)
    fleet.nodes[0].run(
        "cp", "-a", "n1/agent", "n1/agent.json", (copy := site.add("copy")).inner_home
    )
    job = fleet.submit(f"hostname >> began; {UNTIL_GO}", retries=1)
    eventually(lambda: fleet.lines("began"))
    fleet.nodes[0].kill("agent")
    copy.weir("agent", "--detach")
    assert "another machine" in (copy.home / "agent.log").read_text()
    fleet.nodes[0].weir("agent", "--detach")
    fleet.touch("go")
    assert fleet.cluster.wait(job).succeeded and fleet.lines("began") == ["n1"]


def test_no_private_cluster_starts_while_a_daemon_is_away(site):
    fleet = Fleet(site, 0)
    n1 = site.add("n1")
    n1.weir("agent", "--join", fleet.token, "--detach", user="root")
    os.kill(next(iter(n1.processes())), signal.SIGKILL)
    eventually(lambda: not n1.processes())
    assert "its agent is not running" in refused(n1, "submit", "true", user="ana")
    fleet.manager.weir("down")
    assert all("`weir manager --detach`" in refused(fleet.manager, word) for word in ("jobs", "up"))
    assert (
        "without --config"
        in fleet.manager.attempt(site.program, "manager", "-d", "--listen", 7477).stderr
    )


def test_a_stuck_supervisor_does_not_keep_its_node_away(site):
    fleet = Fleet(site, 1)
    job = fleet.submit(f"echo $PPID >> began; {UNTIL_GO}; exit 6")
    os.kill(supervisor := int(eventually(lambda: fleet.lines("began"))[0]), signal.SIGSTOP)
    fleet.manager.kill("manager")
    fleet.manager.weir("manager", "--detach")
    assert fleet.cluster.wait(fleet.submit("true"), timeout=20).succeeded
    fleet.touch("go")
    os.kill(supervisor, signal.SIGCONT)
    assert fleet.cluster.wait(job, timeout=20).exit_code == 6 and len(fleet.lines("began")) == 1


def test_a_dead_supervisor_leaves_nothing_while_its_agent_dials_in_vain(site):
    fleet = Fleet(site, 1)
    (n1,) = fleet.nodes
    fleet.submit("sleep 100 & echo $PPID > began; wait", retries=1)
    supervisor = int(eventually(lambda: fleet.lines("began"))[0])
    fleet.manager.kill("manager")
    n1.plug(False)
    time.sleep(1.2)
    os.kill(supervisor, signal.SIGKILL)
    time.sleep(1.5)
    assert "sleep" not in n1.processes().values()


def test_the_journal_of_an_ended_grant_frees_no_gpu_that_another_has(site):
    fleet = Fleet(site, 1, offers=("--gpus", 2))
    (n1,) = fleet.nodes
    slots = n1.home / "agent/slots"
    ended = fleet.submit(f"echo $CUDA_VISIBLE_DEVICES >> gpus; {UNTIL_GO}", gpus=1)
    eventually(lambda: fleet.lines("gpus"))
    (journal,) = [path.read_bytes() for path in slots.iterdir() if path.is_file()]
    fleet.touch("go")
    fleet.cluster.wait(ended)
    n1.kill("agent")
    eventually(lambda: "weir-supervisor" not in n1.processes().values())
    n1.weir("agent", "--detach")
    for count in (2, 3):
        fleet.submit("echo $CUDA_VISIBLE_DEVICES >> gpus; sleep 100", gpus=1)
        eventually(lambda count=count: len(fleet.lines("gpus")) == count)
        # As if the agent had died before the first supervisor heard that its grant was over.
        n1.kill("agent")
        (slots / "1").write_bytes(journal)
        n1.weir("agent", "--detach")
        eventually(lambda: not (slots / "1").exists())
    assert fleet.lines("gpus") == ["0", "0", "1"]


def test_a_full_disk_at_the_manager_ends_no_lease(site):
    manager, n1 = site.add("manager"), site.add("n1")
    manager.run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", manager.inner_home)
    (site.folder / "config.toml").write_text('policy = { lease = "3s", grace = "0s" }')
    n1.weir(*manager.weir("manager", "--detach", "--config", "config.toml").split()[1:], "--detach")
    manager.weir("submit", "--retries", 1, "sh", "-c", f"echo >> began; {UNTIL_GO}")
    eventually((site.folder / "began").exists)
    manager.attempt("dd", "if=/dev/zero", f"of={manager.inner_home}/filler")
    assert "free space" in refused(manager, "submit", "true")
    time.sleep(5)
    (manager.home / "filler").unlink()
    (site.folder / "go").touch()
    manager.weir("wait", 1)
    assert (site.folder / "began").read_text() == "\n"


def test_a_large_environment_in_many_grants_reaches_the_node(site):
    fleet = Fleet(site, 1, offers=("--cpus", 300))
    env = {f"V{number}": "x" * 120_000 for number in range(8)}
    assert fleet.cluster.wait(fleet.submit("true", array="1-300", env=env), timeout=90).succeeded
