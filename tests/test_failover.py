import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import weir_cluster as weir
from harness.fixtures import REPOSITORY, WEIR, refused, skip_without
from harness.hosts import eventually, is_alive
from harness.replicated import Etcd, leader_among, start_managers

HISTORY = """counters secrets tokens audit made_groups nodes jobs submissions lines
    environments events attempts past_use standing"""


@pytest.fixture(autouse=True)
def needs_etcd():
    skip_without("etcd and etcdctl", shutil.which("etcd") and shutil.which("etcdctl"))


class Pair:
    """Two managers on one etcd member, and a node."""

    def __init__(self, site, etcd_options=(), manager_options=()):
        self.etcd = Etcd(site, 1, *etcd_options)
        self.managers, self.node = [site.add("m1"), site.add("m2")], site.add("n")
        self.etcd.await_health()
        token = start_managers(self.managers, self.etcd, *manager_options)
        self.node.weir("agent", "--join", token, "--detach", "--cpus", 4)
        self.cluster = weir.Cluster(self.node.home)

    def leader(self):
        return eventually(lambda: leader_among(self.managers, self.node))

    def write_megabyte(self):
        return self.cluster.submit(["true"], lines=["x" * 100_000] * 10, cwd="/", hold=True)

    def write_until_refused(self, most_megabytes):
        with pytest.raises(weir.WeirError) as refusal:
            for _ in range(most_megabytes):
                self.write_megabyte()
                time.sleep(0.1)
        return refusal.value

    def compact(self, *options):
        revision = json.loads(self.etcd.control(*options, "get", "-w", "json", "any"))["header"][
            "revision"
        ]
        self.etcd.control(*options, "compact", "--physical", revision)

    def takes_jobs(self):
        return self.node.attempt(self.node.site.program, "submit", "true").returncode == 0


def enable_authentication(etcd, *options):
    """The user weir gets the rights that the docs give it."""
    for line in [
        "user add root:r",
        "user add weir:pw",
        "role add weir",
        "user grant-role weir weir",
        "role grant-permission weir --prefix readwrite /weir/",
        "auth enable",
    ]:
        etcd.control(*options, *line.split())


def tables(host):
    with contextlib.closing(
        sqlite3.connect(f"file:{host.inner_home}/weir.db?mode=ro", uri=True)
    ) as store:

        def rows(table):
            # Each manager times retention by its own clock.
            columns = [
                row[1]
                for row in store.execute(f"PRAGMA table_info({table})")
                if row[1] != "kept_since"
            ]
            return store.execute(
                f"SELECT {', '.join(f'[{name}]' for name in columns)} FROM {table}"
            ).fetchall()

        return {table: rows(table) for table in HISTORY.split()}


def test_nothing_is_lost_or_repeated_under_each_kind_of_fault():
    skip_without("root", os.geteuid() == 0)
    command = [sys.executable, REPOSITORY / "bench/failover.py", "--faults=5", "--weir", WEIR]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdict = json.loads(done.stdout.splitlines()[-1])
    assert (verdict["faults"], verdict["lost"], verdict["repeated"]) == (5, 0, 0) and verdict[
        "tasks"
    ] > 50


def test_a_standby_has_the_whole_history_and_etcd_can_read_none_of_it(site):
    pair = Pair(site)
    first, second = pair.managers
    cluster, secret = pair.cluster, {"PATH": os.environ["PATH"], "SECRET": "hunter2" * 10}
    cluster.wait(
        cluster.submit(
            ["printf", "\udcff"], env=secret, cwd="/", group="a/b", array="1-9:2", mem="1.5G"
        )
    )
    with cluster.open_job(cwd="/") as job:
        job.request(1).next_grant().run(["true"])
    # A commit that is larger than etcd takes in one request.
    held = cluster.submit(
        ["true"], lines=[os.urandom(500).hex() for _ in range(5000)], cwd="/", hold=True
    )
    assert second.weir("run", "--", "whoami", user="ana") == "ana\n"
    eventually(lambda: tables(first) == tables(second))
    dump = subprocess.check_output(
        first.command("etcdctl", "--endpoints", pair.etcd.urls, "get", "--prefix", "")
    )
    assert len(dump) > 5_000_000 and not any(
        word in dump for word in (b"hunter2", b"PRIVATE", b"whoami", b"10.77")
    )

    usage = cluster.usage("job")
    assert "down" in first.attempt(site.program, "down").stderr and pair.leader() is second
    assert (
        cluster.job(held).state == "waiting" and cluster.usage("job", until=2e9, since=0) == usage
    )
    assert "key" in refused(site.add("m3"), "manager", "--detach", "--etcd", pair.etcd.urls)
    assert "weir etcd leave" in refused(first, "manager", "--detach", "--afresh")


def test_every_client_follows_the_leader_and_a_frozen_one_acknowledges_nothing(site):
    pair, laptop = Pair(site), site.add("laptop")
    first, second = pair.managers
    laptop.weir("login", first.weir("token", "issue", "root").strip())
    laptop.weir("slurm", "install", "bin")
    script = (
        "import weir_cluster as w; print(w.Cluster().submit(['true'], name='python'), flush=True); "
    )
    waiter = "import weir_cluster as w; print(w.Cluster().wait(1).state)"
    first.weir("submit", "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done; echo once >> ran")
    with ThreadPoolExecutor(8) as threads:
        waits = [
            threads.submit(laptop.weir, "wait", 1),
            threads.submit(laptop.run, sys.executable, "-c", waiter),
        ]
        time.sleep(1)
        os.kill(first.pid("manager"), signal.SIGSTOP)
        submissions = [
            # This one is in the frozen leader's socket when it wakes.
            threads.submit(first.weir, "submit", "--name", "local", "true"),
            threads.submit(laptop.weir, "submit", "--name", "command", "true"),
            threads.submit(laptop.run, "bin/sbatch", "--parsable", "-J", "slurm", "--wrap", "true"),
            threads.submit(laptop.run, sys.executable, "-c", script),
        ]
        ids = [int(submission.result()) for submission in submissions[1:]]
        (site.folder / "go").touch()
        assert [wait.result() for wait in waits] == ["", "succeeded\n"]
        os.kill(first.pid("manager"), signal.SIGCONT)
        ids.append(int(submissions[0].result()))
    assert [pair.cluster.job(id).name for id in ids] == ["command", "slurm", "python", "local"]
    assert len(pair.cluster.jobs()) == 5 and (site.folder / "ran").read_text() == "once\n"
    assert pair.leader() is second


def test_a_node_refuses_a_former_leader(site):
    pair = Pair(site)
    first, second = pair.managers
    first.kill("manager")
    eventually(
        lambda: json.loads((pair.node.home / "agent/credentials.json").read_text())["addresses"][
            0
        ].startswith(second.address)
    )
    pair.cluster.wait(pair.cluster.submit(["true"], cwd="/"))
    # It now takes itself for the only manager, with a store that lacks that job.
    with contextlib.closing(
        sqlite3.connect(first.inner_home / "weir.db", isolation_level=None)
    ) as store:
        store.execute("UPDATE standing SET journal = NULL")
    first.weir("manager", "--detach", "--afresh")
    second.kill("manager")
    eventually(
        lambda: "a later manager has taken over" in (pair.node.home / "agent.log").read_text()
    )

    # Nodes do follow one that an administrator has put in its place.
    first.kill("manager")
    second.weir("etcd", "leave", "--force")
    second.weir("manager", "--detach")
    assert pair.node.weir("run", "--", "echo", "on") == "on\n" and len(pair.cluster.jobs()) == 2


def test_without_a_quorum_tasks_go_on_and_submissions_are_told_why(site):
    pair = Pair(site)
    job = pair.cluster.submit(
        ["sh", "-c", "until [ -e go ]; do sleep 0.1; done; touch done"], cwd=site.folder, retries=1
    )
    eventually(lambda: pair.cluster.job(job).state == "running")
    pair.etcd.kill(pair.etcd.hosts[0])
    pair.node.weir("slurm", "install", "bin")
    sbatch = subprocess.Popen(
        pair.node.command("bin/sbatch", "--wrap", "true"), stderr=subprocess.PIPE, text=True
    )
    assert "etcd has a quorum" in refused(pair.node, "submit", "true")
    assert any("trying again for a minute" in line for line in sbatch.stderr)
    (site.folder / "go").touch()
    eventually((site.folder / "done").exists)
    pair.etcd.start(pair.etcd.hosts[0])
    assert pair.cluster.wait(job).succeeded and sbatch.wait() == 0 and len(pair.cluster.jobs()) == 2
    assert len(json.loads(pair.node.weir("job", job, "--tasks", "--json"))) == 1


def test_a_cluster_moves_to_etcd_by_tls_and_a_password_and_back(site):
    first, second, node = site.add("m1"), site.add("m2"), site.add("n")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    signed = (
        "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE "
        "-addext subjectAltName=IP:10.77.0.4"
    )
    first.run("sh", "-ec", f"{make} -subj /CN=ca -keyout ca.key -out ca.crt")
    first.run(
        "sh",
        "-ec",
        f"{make} -subj /CN=x {signed} -keyout e.key -out e.crt",
    )
    tls = (
        "--cert-file=e.crt",
        "--key-file=e.key",
        "--trusted-ca-file=ca.crt",
        "--client-cert-auth",
    )
    etcd, control = (
        Etcd(site, 1, *tls, "--bcrypt-cost=4", scheme="https"),
        ("--cacert=ca.crt", "--cert=e.crt", "--key=e.key"),
    )
    etcd.await_health(*control)
    enable_authentication(etcd, *control)
    node.weir("agent", "--join", first.weir("manager", "--detach").split()[-1], "--detach")
    node.weir("run", "--name", "before", "true")
    node.weir("submit", "--name", "across", "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done")
    first.kill("manager")

    options = (
        "--etcd-ca=ca.crt",
        "--etcd-cert=e.crt",
        "--etcd-key=e.key",
        "--etcd-user=weir",
        "--etcd-password-file=pw",
    )
    (site.folder / "pw").write_text("wrong")
    assert "password" in refused(first, "manager", "--detach", "--etcd", etcd.urls, *options)
    assert (
        "certificate"
        in refused(first, "manager", "--detach", "--etcd", etcd.urls, "--etcd-ca=e.crt").lower()
    )
    (site.folder / "pw").write_bytes(b"\xef\xbb\xbfpw\r\n")
    start_managers([first, second], etcd, *options)
    eventually(lambda: second.address in (node.home / "agent/credentials.json").read_text())
    first.weir("down")
    node.weir("run", "--name", "during", "true")
    assert "still running" in refused(first, "etcd", "leave")
    second.kill("manager")
    eventually(lambda: first.attempt(site.program, "etcd", "leave").returncode == 0)
    first.weir("manager", "--detach")
    (site.folder / "go").touch()
    node.weir("wait", "--all")
    assert [job["name"] for job in json.loads(node.weir("jobs", "--json"))] == [
        "before",
        "across",
        "during",
    ]
    assert etcd.control(*control, "--user=root:r", "get", "--prefix", "") == ""


def test_a_standby_that_has_missed_a_compaction_catches_up_from_a_snapshot(site):
    pair = Pair(site)
    first, second = pair.managers
    second.weir("down")
    earlier = json.loads(pair.etcd.control("put", "-w", "json", "/other", "old"))["header"][
        "revision"
    ]
    pair.etcd.control("put", "/other", "new")
    job = pair.cluster.submit(["true"], lines=["x" * 100_000] * 450, cwd="/", hold=True)
    # The journal is trimmed only as far as the last commit but one.
    pair.cluster.hold(job)
    eventually(
        lambda: (
            f"{0:020}" not in pair.etcd.control("get", "--prefix", "--keys-only", "/weir/journal")
        )
    )
    second.weir("manager", "--detach")
    first.weir("down")
    assert pair.leader() is second and pair.cluster.job(job).tasks["total"] == 450
    assert (second.home / "weir.log").read_text().count("fetching a snapshot") == 2
    # Another client's history has not gone with the journal.
    assert pair.etcd.control("get", "--print-value-only", "--rev", earlier, "/other") == "old\n"


def test_an_etcd_that_the_cluster_has_to_itself_is_kept_from_filling(site):
    pair = Pair(site, [f"--quota-backend-bytes={16 << 20}"], ["--etcd-quota=16M"])
    for _ in range(20):
        pair.write_megabyte()
        time.sleep(0.2)
    assert (
        pair.node.weir("run", "--", "echo", "on") == "on\n"
        and pair.etcd.control("alarm", "list") == ""
    )


def test_authentication_is_turned_on_with_no_outage_and_its_user_does_not_fill_etcd(site):
    (site.folder / "pw").write_text("pw")
    user = ["--etcd-user=weir", "--etcd-password-file=pw"]
    pair = Pair(
        site, [f"--quota-backend-bytes={48 << 20}", "--bcrypt-cost=4"], ["--etcd-quota=16M", *user]
    )
    enable_authentication(pair.etcd)
    assert pair.node.weir("run", "--", "echo", "on") == "on\n"
    (site.folder / "pw").write_text("new")
    pair.etcd.hosts[0].run(
        *("etcdctl", "--endpoints", pair.etcd.urls, "--user=root:r"),
        *("user", "passwd", "weir", "--interactive=false"),
        stdin="new\n",
    )

    # This user cannot see whose keys a compaction would touch, and a newer etcd would not let it
    # compact.
    held = pair.write_megabyte()
    refusal = pair.write_until_refused(40)
    assert (
        "until etcd is compacted" in refusal.message
        and "--auto-compaction-retention" in refusal.hint
    )
    pair.cluster.cancel(held)
    pair.compact("--user=root:r")
    eventually(pair.takes_jobs)
    log = (pair.managers[0].home / "weir.log").read_text()
    assert "old commits are filling etcd" in log and "no longer leads" not in log


def test_a_full_etcd_is_named_and_the_cluster_resumes_when_it_has_room(site):
    pair = Pair(site, [f"--quota-backend-bytes={4 << 20}"])
    job = pair.cluster.submit(["sh", "-c", "until [ -e go ]; do sleep 0.1; done"], cwd=site.folder)
    eventually(lambda: pair.cluster.job(job).state == "running")
    put = ("etcdctl", "--endpoints", pair.etcd.urls, "put", "/other")
    eventually(lambda: "space exceeded" in pair.node.attempt(*put, stdin="x" * 500_000).stderr)
    refusal = refused(pair.node, "submit", "true")
    assert (
        "etcd is full" in refusal and "etcdctl alarm disarm" in refusal and "quorum" not in refusal
    )

    pair.compact()
    pair.etcd.control("defrag", "--cluster")
    pair.etcd.control("alarm", "disarm")
    (site.folder / "go").touch()
    eventually(pair.takes_jobs)
    assert pair.cluster.wait(job).succeeded


def test_managers_of_the_last_release_are_upgraded_one_at_a_time(site, released):
    etcd, node = Etcd(site, 1), site.add("n")
    leader, upgraded, new, forgotten = (site.add(f"m{number}") for number in range(4))
    etcd.await_health()

    def start(host, program):
        join = () if host is leader else ("--join", leader.weir("etcd", "key").split()[-1])
        return host.run(
            program, "manager", "--detach", "--etcd", etcd.urls, "--listen", host.address, *join
        )

    node.weir("agent", "--join", start(leader, released).split()[-1], "--detach", "--cpus", 4)
    start(upgraded, released), start(forgotten, released)
    upgraded.kill("manager")
    # These commits are in the old format, and are new to the manager that is being upgraded.
    leader.run(released, "run", "--name", "before", "true")
    leader.run(
        released,
        "submit",
        "--name",
        "across",
        "--",
        "sh",
        "-c",
        "until [ -e go ]; do sleep 0.1; done",
    )
    upgraded.weir("manager", "--detach")
    start(new, site.program)
    leader.run(released, "submit", "--name", "queued", "--hold", "true")
    eventually(
        lambda: (
            len(tables(upgraded)["jobs"]) == 3 and tables(upgraded)["jobs"] == tables(new)["jobs"]
        )
    )
    assert (upgraded.home / "weir.log").read_text().count("fetching a snapshot") == 1

    forgotten_pid = forgotten.pid("manager")
    os.kill(forgotten_pid, signal.SIGSTOP)
    leader.kill("manager")
    first = eventually(lambda: leader_among([upgraded, new], node))
    os.kill(forgotten_pid, signal.SIGCONT)
    eventually(lambda: not is_alive(forgotten_pid))
    assert "run the leader's version of weir" in (forgotten.home / "weir.log").read_text()

    # Its store has come to no harm, and it can lead once it has been upgraded.
    forgotten.weir("manager", "--detach")
    (new if first is upgraded else upgraded).weir("down")
    first.weir("down")
    eventually(lambda: leader_among([forgotten], node))
    (site.folder / "go").touch()
    node.weir("wait", 2)
    states = [(job["name"], job["state"]) for job in json.loads(node.weir("jobs", "--json"))]
    assert sorted(states) == [
        ("across", "succeeded"),
        ("before", "succeeded"),
        ("queued", "waiting"),
    ]
