"""Starting tasks on a node whose mounts, directory or supervisors are broken."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import Fleet, refused, skip_without
from harness.hosts import eventually

HERE = Path(__file__).parent
SHORT_GRACE = 'policy.grace = "0.5s"'


def hang_folder(node, *options):
    """A folder that hangs whoever looks into it on that node."""
    skip_without("/dev/fuse", Path("/dev/fuse").exists())
    folder = node.site.folder / "nfs"
    folder.mkdir()
    command = node.command(sys.executable, HERE / "hung_mount.py", folder, *options)
    server = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert server.stdout and server.stdout.readline()
    return folder


def has_child(node):
    """Whether one of the node's supervisors has made a process."""
    supervisors = [pid for pid, name in node.processes().items() if name == "weir-supervisor"]
    lists = [path for pid in supervisors for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return any(path.read_text() for path in lists)


def test_a_start_that_hangs_ends_at_its_time_limit_and_says_where(site):
    fleet = Fleet(site, 1, offers=("--cpus", 6))
    nfs = hang_folder(fleet.nodes[0])
    cases = [
        (f"enter the folder {nfs}/project", ["true"], {"cwd": nfs / "project"}),
        (f"write the output to {nfs}/out", ["true"], {"output": nfs / "out"}),
        (f"run `{nfs}/program`", [nfs / "program"], {}),
        ("run `true`", ["true"], {"env": {"PATH": f"{nfs}/bin:/usr/bin:/bin"}}),
        ("TMPDIR", ["true"], {"env": {"TMPDIR": f"{nfs}/tmp"}}),
    ]
    jobs = [
        fleet.cluster.submit(command, time_limit=1.5, **options) for _, command, options in cases
    ]
    assert fleet.cluster.wait(fleet.submit("true"), timeout=20).succeeded
    for (step, _, _), job in zip(cases, fleet.cluster.wait(jobs, timeout=30), strict=True):
        assert job.state == "failed" and job.exit_code == 124
        assert step in job.reason.message and "on n1: there was no answer" in job.reason.message


def test_a_slurm_job_whose_output_file_hangs_can_be_cancelled(site):
    fleet = Fleet(site, 1, 'policy.grace = "1h"')
    nfs = hang_folder(fleet.nodes[0])
    fleet.manager.weir("slurm", "install", "bin")
    job = int(
        fleet.manager.run("bin/sbatch", "--parsable", "--output", nfs / "out", "--wrap", "true")
    )
    eventually(lambda: has_child(fleet.nodes[0]))
    fleet.manager.run("bin/scancel", job)
    assert fleet.cluster.wait(job, timeout=20).state == "cancelled"


@pytest.mark.parametrize("options", [(), ("unkillable",)], ids=["killable", "unkillable"])
def test_cancelling_frees_the_room_of_a_task_that_hangs(site, options):
    fleet = Fleet(site, 1, 'policy.grace = "1h"', offers=("--cpus", 1))
    nfs = hang_folder(fleet.nodes[0], *options)
    starting = fleet.cluster.submit(["true"], cwd=nfs / "project")
    eventually(lambda: has_child(fleet.nodes[0]))
    running = fleet.submit(f"echo > began; cat {nfs}/data")
    other = fleet.submit("true")

    # A start gets no grace period, as there is no program to use it.
    fleet.cluster.cancel(starting)
    assert fleet.cluster.wait(starting, timeout=20).state == "cancelled"
    eventually(lambda: "cat" in fleet.nodes[0].processes().values())
    fleet.cluster.cancel(running, kill=True)
    assert fleet.cluster.wait(running, timeout=20).state == "cancelled"
    assert fleet.cluster.wait(other, timeout=20).succeeded
    assert ("cat" in fleet.nodes[0].processes().values()) == bool(options)
    assert fleet.states() == {"n1": "up"}


def test_the_lease_ends_a_start_that_hangs(site):
    fleet = Fleet(site, 1, 'policy = { lease = "2s", grace = "0.5s" }')
    (n1,) = fleet.nodes
    nfs = hang_folder(n1)
    fleet.cluster.submit(["true"], cwd=nfs / "project", retries=1)
    eventually(lambda: has_child(n1))
    n1.plug(False)
    eventually(lambda: not has_child(n1))


def test_the_program_is_looked_for_with_the_users_own_rights(site):
    """Root without its capabilities stands in for root on an NFS mount with root_squash."""
    fleet = Fleet(site, 0)
    node = site.add("n1")
    squashed = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
    node.run(*squashed, site.program, "agent", "--join", fleet.token, "--detach", "--cpus", 1)
    home = site.folder / "private"
    home.mkdir(mode=0o700)
    for name in ("date", "only-here"):
        (home / name).write_text(f"#!/bin/sh\necho own {name} > /dev/stdout\n")
        (home / name).chmod(0o755)
    node.run("chown", "-R", "ana:ana", home)
    fleet.manager.environment["PATH"] = f"{home}:/usr/bin:/bin"
    for name in ("date", "only-here"):
        assert fleet.manager.weir("run", "--chdir", home, name, user="ana") == f"own {name}\n"
    assert "no such program" in refused(fleet.manager, "run", "only-here", user="ben")


def fleet_with_directory(site):
    """Its node also asks `flaky_directory.c` for users' groups."""
    skip_without("cc", shutil.which("cc"))
    fleet = Fleet(site, 0, SHORT_GRACE)
    node = site.add("n1")
    modules = site.folder / "modules"
    modules.mkdir()
    build = ["cc", "-shared", "-fPIC", f'-DFOLDER="{site.folder}"', "-Wl,-soname,libnss_flaky.so.2"]
    subprocess.run(
        [*build, "-o", modules / "libnss_flaky.so.2", HERE / "flaky_directory.c"], check=True
    )
    (site.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files flaky\nhosts: files\n")
    node.run("mount", "-t", "tmpfs", "tmpfs", "/var/cache")
    node.run("/sbin/ldconfig", "-X", "-C", site.folder / "ld.so.cache", modules)
    for name in ("ld.so.cache", "nsswitch.conf"):
        node.run("mount", "--bind", site.folder / name, f"/etc/{name}")
    fleet.nodes.append(fleet.join(node, "--cpus", 1))
    return fleet


def test_a_directory_that_fails_or_hangs_stops_only_that_users_start(site):
    fleet = fleet_with_directory(site)
    fleet.touch("outage")
    assert "cannot look up the groups of ana on n1" in refused(
        fleet.manager, "run", "id", user="ana"
    )

    fleet.touch("hang")
    said = refused(fleet.manager, "run", "--time", "1.5s", "id", user="ana")
    assert "cannot look up user ana on n1: there was no answer" in said
    assert fleet.manager.weir("run", "--time", "20s", "id", "-un", user="ben") == "ben\n"


def test_a_queue_waits_out_an_outage_of_the_directory(site):
    fleet = fleet_with_directory(site)
    fleet.touch("outage")
    job = int(fleet.manager.weir("submit", "--array", "1-20", "true", user="ana"))
    eventually(
        lambda: (reason := fleet.cluster.job(job).reason) and "cannot look up" in reason.message
    )
    (site.folder / "outage").unlink()
    assert fleet.cluster.wait(job, timeout=90).succeeded


def test_a_change_of_groups_reaches_the_next_tasks_of_an_array(site):
    fleet = fleet_with_directory(site)
    (site.folder / "gid").write_text("64001")
    (site.folder / "seen").touch()
    (site.folder / "seen").chmod(0o666)
    script = "id -G >> seen; sleep 0.02"
    fleet.manager.weir("submit", "--array", "1-100000", "sh", "-c", script, user="ana")
    assert "64001" in eventually(lambda: fleet.lines("seen"))[0]
    (site.folder / "gid").write_text("64002")
    eventually(lambda: "64002" in fleet.lines("seen")[-1], 10)
    assert "64001" not in fleet.lines("seen")[-1]


def test_a_stopped_idle_supervisor_holds_up_neither_a_task_nor_a_new_agent(site):
    fleet = Fleet(site, 1, offers=("--cpus", 1))
    (n1,) = fleet.nodes

    def stop_the_supervisor():
        job = fleet.cluster.wait(fleet.submit("echo $PPID"), timeout=20)
        slots = n1.home / "agent/slots"
        eventually(lambda: all(path.stat().st_size == 0 for path in slots.iterdir()))
        os.kill(int(fleet.cluster.logs(job.id)), signal.SIGSTOP)

    stop_the_supervisor()
    stop_the_supervisor()
    n1.kill("agent")
    n1.weir("agent", "--detach")
    assert fleet.cluster.wait(fleet.submit("true"), timeout=20).succeeded


def test_a_released_supervisor_finishes_its_task_and_is_then_replaced(site, released):
    fleet = Fleet(site, 0)
    node = site.add("n1")
    node.run(released, "agent", "--join", fleet.token, "--detach", "--cpus", 1)
    script = "echo $PPID >> parents; seq 1000; while [ ! -e go ]; do sleep 0.02; done"
    job = fleet.submit(script, array="1-3")
    eventually(lambda: fleet.lines("parents"))
    node.kill("agent")
    node.weir("agent", "--detach")
    fleet.touch("go")

    assert fleet.cluster.wait(job, timeout=30).succeeded
    old, *later = fleet.lines("parents")
    assert len(later) == 2 and old not in later
    assert fleet.cluster.logs(job, task=1).split() == [str(number) for number in range(1, 1001)]
    eventually(lambda: int(old) not in node.processes())


@pytest.mark.parametrize("has_soft_limits", [False, True])
def test_a_released_supervisor_is_given_no_launch_that_it_would_get_wrong(
    site, released, monkeypatch, has_soft_limits
):
    if not has_soft_limits:
        # The released package sent no limits.
        monkeypatch.setattr("weir_cluster._fields.SOFT_LIMITS_VARIABLE", "NO_LIMITS")
    fleet = Fleet(site, 0)
    node = site.add("n1")
    node.run(released, "agent", "--join", fleet.token, "--detach", "--cpus", 1)
    job = fleet.cluster.open_job(cwd=site.folder)
    request = job.request(1)
    grant = request.next_grant(timeout=30)
    script = "echo $PPID $WEIR_SOFT_LIMITS >> parents; while [ ! -e go ]; do sleep 0.02; done"
    command = ["sh", "-c", script]
    job.launch(grant, command)
    eventually(lambda: fleet.lines("parents"))
    node.kill("agent")
    node.weir("agent", "--detach")

    # Only the first of these brings the program, and the second must not get past its refusal.
    tasks = [job.launch(grant, command)]
    with contextlib.suppress(weir.GrantGone):  # On a slow machine, the recall may come first.
        tasks.append(job.launch(grant, command))
    fleet.touch("go")
    ends = (
        event
        for event in job.events(timeout=30)
        if isinstance(event, weir.Exited | weir.Unstarted) and event.task in tasks
    )
    expected = weir.Unstarted if has_soft_limits else weir.Exited
    assert [type(next(ends)) for _ in tasks] == [expected] * len(tasks)

    if has_soft_limits:
        job.give_back(grant)
        assert request.next_grant(timeout=30).run(command).exit_code == 0
        old, new = (line.split() for line in fleet.lines("parents"))
        # The old supervisor passed the limits on as a variable, and the new one takes them out.
        assert len(old) == 2 and len(new) == 1 and old[0] != new[0]
    else:
        assert len(set(fleet.lines("parents"))) == 1
    job.close()


def test_a_released_manager_can_use_a_new_agent(site, released):
    manager, node = site.add("manager"), site.add("n1")
    token = manager.run(released, "manager", "--detach").split()[-1]
    node.weir("agent", "--join", token, "--detach", "--cpus", 1)
    assert len(manager.run(released, "run", "seq", 5000).split()) == 5000
    assert not json.loads(manager.run(released, "job", 1, "--json"))["usage"].get("output_cut")
    assert "on n1: no such program" in manager.attempt(released, "run", "no-such-program").stderr
