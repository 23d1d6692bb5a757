"""One user's mistake stays theirs (R10): the manager's bounds, and the means of cleaning up."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import UNTIL_GO, Fleet, refused
from harness.hosts import eventually

# It submits until it is refused, and prints how many were taken and why the next was not.
FLOOD = """
import http.client, json, os, socket, sys
connection = http.client.HTTPConnection("weir")
connection.sock = socket.socket(socket.AF_UNIX)
connection.sock.connect(sys.argv[1])
for taken in range(100_000):
    environment = ["A=" + os.urandom(15_000).hex()]
    job = {"command": ["true"], "folder": "/", "hold": True, "environment": environment}
    connection.request("POST", "/v1/jobs", json.dumps(job))
    answer = json.load(connection.getresponse())
    if "id" not in answer:
        break
print(json.dumps([taken, answer]))
"""


def purge(cluster, **selection):
    output_only = selection.pop("output_only", False)
    return cluster._connection.write(
        "POST", "/v1/jobs/purge", {"jobs": selection, "output_only": output_only}
    )


def test_a_users_unfinished_jobs_are_bounded_and_nobody_elses(site):
    fleet = Fleet(site, 1, "policy.max_jobs_per_user = 3")
    manager = fleet.manager
    for _ in range(3):
        manager.weir("submit", "--hold", "--array", "1-1000000", "true", user="ana")
    manager.kill("manager")
    manager.weir("manager", "--detach")
    assert "already has 3 unfinished jobs, which is the policy's `max_jobs_per_user`" in refused(
        manager, "submit", "true", user="ana"
    )
    assert manager.weir("run", "echo", "served", user="ben") == "served\n"
    manager.weir("cancel", 1, user="ana")
    assert manager.weir("run", "echo", "again", user="ana") == "again\n"


def test_a_user_who_has_stored_too_much_is_refused_and_their_queue_waits_until_they_purge(lab):
    cluster = lab.up(2, 'policy.max_stored_per_user = "1M"')
    history = cluster.wait(cluster.submit(["true", *["x" * 100_000] * 8], env={})).id
    array = cluster.submit(["/bin/sh", "-c", "printf %01000d 0"], array="1-700", env={})
    eventually(lambda: (reason := cluster.job(array).reason) and reason.code == "storage_limit", 60)
    with pytest.raises(weir.WeirError, match="max_stored_per_user") as refusal:
        cluster.submit(["true"], env={})
    assert refusal.value.code == "over_limit"

    assert purge(cluster, all=True) == {"jobs": 1, "unfinished": 1}
    assert cluster.wait(array, timeout=60).succeeded
    assert history not in [job.id for job in cluster.jobs()]


def test_a_flood_that_would_fill_the_disk_stops_only_its_user_and_can_be_cleared(site):
    manager = site.add("manager")
    manager.run("mount", "-t", "tmpfs", "-o", "size=60m,mode=711", "tmpfs", manager.inner_home)
    manager.weir("up", "--detach", "--cpus", 2)
    cluster = weir.Cluster(manager.home)
    running = manager.weir(
        "submit", "sh", "-c", "until [ -e go ]; do sleep 0.05; done", user="ben"
    ).strip()

    def flood():
        return json.loads(
            manager.run(
                "/usr/bin/python3", "-c", FLOOD, manager.inner_home / "weir.sock", user="ana"
            )
        )

    taken, refusal = flood()
    assert taken > 1000 and refusal["code"] == "over_limit" and "free space" in refusal["message"]
    assert manager.weir("run", "echo", "served", user="ben") == "served\n"
    assert "a commit failed" not in (manager.home / "weir.log").read_text()

    # Something else then takes what is left.
    manager.attempt("dd", "if=/dev/zero", f"of={manager.inner_home}/filler")
    eventually(lambda: not (manager.home / "weir.reserve").exists())
    assert len(cluster.jobs(user="ana")) >= taken
    cluster._connection.write(
        "POST", "/v1/jobs/change", {"jobs": {"user": "ana"}, "action": "cancel"}
    )
    assert purge(cluster, user="ana")["jobs"] >= taken
    assert f"jobs 2-{taken + 1} of ana" in manager.weir("audit")
    assert manager.weir("run", "echo", "again", user="ana") == "again\n"
    (manager.home / "filler").unlink()
    (site.folder / "go").touch()
    manager.weir("wait", running)


def test_refused_lists_of_lines_do_not_stay_in_the_store(lab):
    cluster = lab.up()
    for _ in range(12):
        with pytest.raises(weir.WeirError, match="no node has any"):
            cluster.submit(["echo"], lines=["x" * 100_000] * 40, gpus=1)
    lab.weir("down")
    assert os.path.getsize("home/weir.db") < 25 << 20


def test_a_purge_deletes_output_on_nodes_and_keeps_usage(site):
    fleet = Fleet(site, 1)
    manager, (node,), cluster = fleet.manager, fleet.nodes, fleet.cluster
    anas = [int(manager.weir("submit", "seq", count, user="ana")) for count in (1, 9999)]
    bens = int(manager.weir("submit", "seq", 9999, user="ben"))
    cluster.wait([*anas, bens])
    usage = fleet.json("usage", "--by", "user")
    assert "belongs to user ben" in refused(manager, "purge", anas[0], bens, user="ana")
    assert "only an administrator" in refused(manager, "purge", "--user", "ben", user="ana")

    assert purge(cluster, user="ana", output_only=True)["jobs"] == 2
    eventually(lambda: not (node.home / f"agent/logs/{anas[1]}").exists())
    for job in anas:
        assert cluster.job(job).succeeded and "purged" in refused(manager, "logs", job)
    assert purge(cluster, user="ana")["jobs"] == 2
    assert [job.id for job in cluster.jobs()] == [bens] and cluster.logs(bens).endswith("9999\n")
    assert [row["seconds"] for row in fleet.json("usage", "--by", "user")] == [
        row["seconds"] for row in usage
    ]

    # A node that is away deletes its part when it is back.
    node.kill("agent")
    purge(cluster, ids=[bens])
    node.weir("agent", "--detach")
    eventually(lambda: not (node.home / f"agent/logs/{bens}").exists())


def test_only_an_administrator_releases_an_administrators_hold(site):
    fleet = Fleet(site, 1)
    manager, cluster = fleet.manager, fleet.cluster
    own, admins = (int(manager.weir("submit", "--hold", "true", user="ana")) for _ in range(2))
    manager.weir("hold", admins)
    manager.weir("hold", admins, user="ana")
    manager.kill("manager")
    manager.weir("manager", "--detach")
    assert f"an administrator has held job {admins}" in refused(
        manager, "release", admins, user="ana"
    )
    manager.weir("release", "--all", user="ana")
    assert cluster.wait(own).succeeded and cluster.job(admins).reason.code == "held_by_admin"
    manager.weir("release", admins)
    assert cluster.wait(admins).succeeded


def test_a_users_tiny_tasks_on_a_node_are_bounded_and_others_start_beside_them(site):
    fleet = Fleet(site, 1, "policy.max_tasks_on_a_node = 5")
    manager = fleet.manager
    flood = int(
        manager.weir("submit", "--cpus", 0.001, "--array", "1-1000", "sleep", 100, user="ana")
    )
    eventually(lambda: fleet.cluster.job(flood).reason.code == "task_limit")
    assert manager.weir("run", "--cpus", 0.001, "echo", "served", user="ben") == "served\n"
    assert fleet.cluster.job(flood).tasks["running"] == 5


def test_steps_that_ask_for_nothing_take_turns_under_the_same_bound(lab):
    cluster = lab.up(2, "policy.max_tasks_on_a_node = 5")
    hosts = [cluster.submit(["sleep", "100"]) for _ in range(2)]
    eventually(lambda: all(cluster.job(host).state == "running" for host in hosts))
    step = {
        "command": UNTIL_GO,
        "folder": str(lab.folder),
        "environment": [f"PATH={os.environ['PATH']}"],
    }
    steps = [
        lab.http("POST", "jobs", {**step, "within": {"job": host}})[1]["id"]
        for host in hosts
        for _ in range(6)
    ]
    assert cluster.nodes()[0]["grants"] == 2 + 5
    lab.restart()
    assert cluster.nodes()[0]["grants"] == 2 + 5
    Path("go").touch()
    assert all(job.succeeded for job in cluster.wait(steps, timeout=60))


def test_a_large_environment_crosses_to_a_node_once_for_all_its_grants(site):
    fleet = Fleet(site, 1, offers=("--cpus", 40))
    text = random.Random(1).randbytes(50_000).hex()

    def received():
        return json.loads(fleet.nodes[0].run("ip", "-json", "-stats", "link", "show", "eth0"))[0][
            "stats64"
        ]["rx"]["bytes"]

    before = received()
    job = fleet.submit(
        'printf %s "$LARGE" | cksum', array="1-40", env={"LARGE": text, "PATH": os.environ["PATH"]}
    )
    assert fleet.cluster.wait(job).succeeded
    assert received() - before < 4 * len(text)
    assert fleet.cluster.logs(job) == 40 * subprocess.check_output(["cksum"], input=text, text=True)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["mysql -pSECRET -e x"], "mysql"),
        (["/usr/bin/curl -u ana:SECRET/1 example"], "curl"),
        (["TOKEN=SECRET", "python"], "sh"),
        (["TOKEN=a/SECRET python x.py"], "sh"),
        (["true;TOKEN=SECRET"], "true"),
        (["runs/lr=0.1/train.sh", "SECRET"], "train.sh"),
    ],
)
def test_a_jobs_name_has_nothing_but_its_program(lab, command, name):
    cluster = lab.up()
    assert cluster.job(cluster.submit(command, hold=True)).name == name


@pytest.mark.parametrize("shape", [{}, {"gang": 2}])
def test_a_preemptible_job_that_is_not_to_be_requeued_is_cancelled_by_an_eviction(lab, shape):
    cluster = lab.up(2, 'policy.reclaim_after = "0s"\ngroups.spare.weight = 0')
    job = {
        "command": ["/bin/sleep", "100"],
        "folder": "/",
        "group": "spare",
        "preemptible": True,
        "no_requeue": True,
    }
    cpus = 2 / shape.get("gang", 1)
    victim = lab.http("POST", "jobs", {**job, **shape, "resources": {"cpu": cpus}})[1]["id"]
    eventually(lambda: cluster.job(victim).state == "running")
    assert cluster.wait(cluster.submit(["true"]), timeout=30).succeeded
    ended = cluster.wait(victim, timeout=30)
    assert (ended.state, ended.reason.code) == ("cancelled", "preempted")
