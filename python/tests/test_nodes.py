"""Joining, draining and removing nodes, and work that spans them."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import Fleet, refused
from hosts import eventually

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
    assert fleet.cluster.wait(running).succeeded and fleet.cluster.job(waiting).reason.code == "nodes_down"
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
    fleet.manager.weir("node", "remove", "n1")
    assert fleet.cluster.wait(plain, timeout=1).reason.code == "lost" and fleet.states() == {}
    fleet.join(site.add("n2"))
    eventually(lambda: fleet.lines("began")[2:] == ["n2"])
    assert "revoked" in refused(n1, "agent", "--detach")
    assert "still running" in refused(n1, "agent", "--join", fleet.token)
    fleet.touch("go")
    assert fleet.cluster.wait(retried).succeeded and "9999" in fleet.cluster.logs(retried)
    eventually(lambda: not n1.processes())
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
    assert fleet.manager.weir("run", "--gang", 3, "--time", "20s", sys.executable, "-c", script) == "2\n"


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
    assert (done.stdout, done.stderr) == (f"{[(f'n{n}', 5_000_000) for n in (1, 2, 3)]} 1999000\nTrue\n", "")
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
