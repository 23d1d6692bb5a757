"""Homes that machines share, daemons that are away, and what a start and a stop leave behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import WEIR, refused, skip_without
from harness.hosts import USERS, eventually, is_alive

PYTHON = [f"PYTHONPATH={Path(weir.__file__).parents[1]}", sys.executable, "-c"]
LIST_JOBS = "import weir_cluster as weir; print([job.name for job in weir.Cluster().jobs()])"


@pytest.fixture
def hosts(site):
    """Two hosts share the folder `shared`, but not its locks or sockets, as with NFS's `nolock`."""
    skip_without("bindfs", shutil.which("bindfs") and os.path.exists("/dev/fuse"))
    for name in ("export", "shared"):
        (site.folder / name).mkdir()
    both = [site.add("alpha"), site.add("beta")]
    for host in both:
        host.run("bindfs", "-o", "attr_timeout=0,entry_timeout=0", "export", "shared")
    return both


def in_usual_home(host, *command):
    """Root, whose own folder is the shared one."""
    return host.attempt("env", "-u", "WEIR_HOME", f"HOME={host.site.folder}/shared", *command)


def in_named_home(host, *arguments, program=None):
    return host.attempt(
        "env", f"WEIR_HOME={host.site.folder}/shared/home", program or host.site.program, *arguments
    )


def crash(pid_file):
    pid = int(pid_file.read_text())
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_alive(pid))


def test_each_machine_has_its_own_cluster_in_a_usual_home_that_they_share(site, hosts):
    alpha, beta = hosts
    assert (
        in_usual_home(alpha, site.program, "run", "--name", "alpha", "hostname").stdout == "alpha\n"
    )
    assert "a home that alpha used first" in in_usual_home(beta, site.program, "jobs").stderr
    submit = "import weir_cluster as weir; weir.wait(weir.submit(['hostname'], name='beta'))"
    path = f"PATH={site.folder}:/usr/bin:/bin"
    assert in_usual_home(beta, path, *PYTHON, submit).returncode == 0
    for host in hosts:
        assert in_usual_home(host, *PYTHON, LIST_JOBS).stdout == f"['{host.name}']\n"
        assert in_usual_home(host, site.program, "down").returncode == 0
    # Whichever starts first, each has its own jobs again.
    for host in (beta, alpha):
        assert in_usual_home(host, site.program, "up", "--detach").returncode == 0
        assert in_usual_home(host, site.program, "logs", "1").stdout == f"{host.name}\n"


def test_a_named_home_serves_one_machine_at_a_time(site, hosts):
    alpha, beta = hosts
    pid_file = site.folder / "export/home/weir.pid"
    assert in_named_home(alpha, "manager", "--detach").returncode == 0
    assert in_named_home(alpha, "submit", "--hold", "--park", "true").stdout == "1\n"
    first = int(pid_file.read_text())
    for command in (
        ["jobs"],
        ["run", "true"],
        ["manager", "--detach"],
        ["down"],
        ["restore", "copy"],
    ):
        assert "is in use by another machine, alpha" in in_named_home(beta, *command).stderr
    python = ["env", f"WEIR_HOME={site.folder}/shared/home", f"PATH={site.folder}", *PYTHON]
    assert "is in use by another machine, alpha" in beta.attempt(*python, LIST_JOBS).stderr
    assert is_alive(first)

    # After a stop it can move. After a crash, its own machine takes it up, and another only when
    # told to.
    assert in_named_home(alpha, "down").returncode == 0
    for _ in range(2):
        assert in_named_home(beta, "manager", "--detach").returncode == 0
        crash(pid_file)
    remedy = in_named_home(alpha, "manager", "--detach").stderr.split("`")[-2]
    alpha.run("sh", "-c", remedy)
    assert in_named_home(alpha, "manager", "--detach").returncode == 0
    assert "held" in in_named_home(alpha, "jobs").stdout

    # One that was wrongly taken to have gone stops by itself.
    second = int(pid_file.read_text())
    beta.run("sh", "-c", remedy)
    in_named_home(beta, "manager", "--detach")
    eventually(lambda: not is_alive(second))


def test_a_shared_home_of_the_last_release_is_left_to_its_machine(site, hosts, released):
    alpha, beta = hosts
    assert in_named_home(alpha, "run", "echo", "old", program=released).stdout == "old\n"
    assert "is in use by another machine, alpha" in in_named_home(beta, "up", "--detach").stderr
    crash(site.folder / "export/home/weir.pid")
    assert in_named_home(alpha, "up", "--detach").returncode == 0
    assert in_named_home(alpha, "logs", "1").stdout == "old\n"


def test_down_stops_this_machines_daemons_whatever_host_name_they_have(site):
    host = site.add("container")
    host.weir(*host.weir("manager", "--detach").split()[1:], "--detach")
    daemons = [host.pid("manager"), host.pid("agent")]
    subprocess.run([WEIR, "down"], env={"WEIR_HOME": str(host.inner_home)}, check=True)
    assert not any(map(is_alive, daemons))


def test_down_signals_no_stranger(lab):
    """Another machine has the lock and the pid, as on NFS with an agent of the last release."""
    Path("home").mkdir()
    stranger = lab.spawn(["sleep", "600"])
    Path("home/agent.pid").write_text(f"{stranger.pid}\n")
    done = subprocess.run(
        ["flock", "home/agent.lock", WEIR, "down"], capture_output=True, timeout=30
    )
    assert stranger.poll() is None and done.returncode == 1


def test_deleting_the_lock_lets_no_second_manager_in(lab):
    lab.up(1, "", "--listen", "127.0.0.1:0")
    pid = Path("home/weir.pid").read_text()
    Path("home/weir.lock").unlink()
    assert "already running" in lab.weir("up", "--detach", check=False)
    assert Path("home/weir.pid").read_text() == pid
    lab.weir("down")
    assert not is_alive(int(pid))


@pytest.mark.parametrize("end", ["down", "crash"])
def test_a_stopped_private_cluster_shows_its_jobs_and_runs_none(lab, monkeypatch, end):
    cluster = lab.up(1)
    lab.weir("run", "seq", 100_000)
    running = cluster.submit(["sh", "-c", "seq 100000; until [ -e go ]; do sleep 0.02; done"])
    queued = cluster.submit(["touch", "ran"])
    expected = lab.weir("logs", 1)
    eventually(lambda: cluster.logs(running) == expected)
    if end == "crash":
        lab.crash()
    else:
        lab.weir("down", "--cancel")
    Path("tmp").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("TMPDIR", str(lab.folder / "tmp"))
        assert lab.weir("logs", 1) == expected and lab.weir("logs", "--follow", running).startswith(
            expected
        )
        states = [job["state"] for job in json.loads(lab.weir("jobs", "--json"))]
        assert states == ["succeeded", "running" if end == "crash" else "cancelled", "waiting"]
        assert "as it was left" in lab.weir("job", queued, check=False)
    assert not Path("ran").exists() and os.listdir("tmp") == []
    with pytest.raises(weir.WeirError, match="its jobs and their output are kept"):
        cluster.jobs()
    Path("go").touch()
    lab.weir("up", "--detach")
    assert cluster.wait(queued).succeeded


def test_a_manager_takes_the_machine_once_a_private_cluster_has_let_go(site):
    host = site.add("login")
    host.weir("run", "true", user="ana")
    host.weir("manager", "--detach")
    host.weir("down", user="ana")
    eventually(lambda: host.attempt(site.program, "nodes", user="ben").returncode == 0, 10)
    assert "another daemon answers this machine's users" in (host.home / "weir.log").read_text()


def test_after_a_reboot_users_start_no_private_cluster_until_root_says_down(site):
    host = site.add("login")
    (site.folder / "root").mkdir(mode=0o700)
    as_root = ["env", "-u", "WEIR_HOME", f"HOME={site.folder}/root", site.program]
    host.run(*as_root, "manager", "--detach")
    crash(site.folder / "root/.local/state/weir/weir.pid")
    host.run("rmdir", "/run/weir")
    for user in USERS:
        assert "its manager is not running" in refused(host, "run", "true", user=user)
    host.run(*as_root, "down")
    assert host.weir("run", "echo", "private", user="ana") == "private\n"


def test_only_the_first_start_makes_a_join_token(lab):
    start = ["manager", "--detach", "--listen", "127.0.0.1:0"]
    assert lab.weir(*start).startswith("weir agent --join")
    (token,) = json.loads(lab.weir("token", "list", "--json"))
    lab.weir("token", "revoke", token["id"])
    lab.weir("down")
    assert lab.weir(*start) == "" and json.loads(lab.weir("token", "list", "--json")) == []


def test_a_daemons_log_is_bounded(lab):
    lab.up()
    log = Path("home/weir.log")
    pid = int(Path("home/weir.pid").read_text())
    for _ in range(2):
        os.truncate(log, 16 << 20)
        os.kill(pid, signal.SIGHUP)
        eventually(lambda: log.exists() and 0 < log.stat().st_size < 1 << 20, 10)
    assert sorted(path.name for path in log.parent.glob("weir.log*")) == ["weir.log", "weir.log.1"]
    assert "reloaded the configuration" in log.read_text()
