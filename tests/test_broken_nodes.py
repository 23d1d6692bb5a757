"""A broken node swallows no queue: tasks that it cannot start, and retries, go to other nodes."""

import socket

import pytest

from harness.fixtures import Fleet, refused
from harness.hosts import eventually

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def project(site):
    """A shared folder, with a program in it."""
    folder = site.folder / "shared/project"
    folder.mkdir(parents=True)
    (folder / "program").write_text("#!/bin/sh\nsleep 0.02\n")
    (folder / "program").chmod(0o755)
    return folder


def lose_mount(host):
    host.run("mount", "-t", "tmpfs", "tmpfs", host.site.folder / "shared")


def attempts(fleet, job):
    return [(task["node"], task["state"]) for task in fleet.json("job", job, "--tasks")]


@pytest.mark.parametrize("lacks", ["folder", "program", "output folder"])
def test_an_array_goes_round_a_node_that_lacks_something(site, project, lacks):
    fleet = Fleet(site, 2)
    lose_mount(fleet.nodes[0])
    job = fleet.cluster.submit(
        [project / "program"] if lacks == "program" else ["sleep", "0.02"],
        cwd=project if lacks == "folder" else "/",
        output=project / "out" if lacks == "output folder" else None,
        array="1-30",
    )
    assert fleet.cluster.wait(job, timeout=60).succeeded
    assert attempts(fleet, job) == [("n2", "succeeded")] * 30


def test_a_node_that_lacks_the_user_is_passed_over_and_input_reaches_the_next(site):
    fleet = Fleet(site, 0)
    fleet.join(site.add("bare", users=()), "--cpus", 2)
    fleet.join(site.add("whole"), "--cpus", 2)
    assert (
        fleet.manager.weir("run", "sh", "-c", "hostname; cat", user="ana", stdin="typed\n")
        == "whole\ntyped\n"
    )


def test_single_jobs_wait_for_a_busy_node_however_many_idle_ones_are_broken(site, project):
    fleet = Fleet(site, 5, offers=("--cpus", 1))
    for node in fleet.nodes[:4]:
        lose_mount(node)
    fleet.submit(UNTIL_GO, labels={"is": "n5"})
    jobs = [fleet.cluster.submit(["true"], cwd=project) for _ in range(5)]
    expected = (
        "it could not start on n1 and 3 more, and waits for another node (cannot enter the folder"
    )
    eventually(
        lambda: all(
            (reason := fleet.cluster.job(job).reason) and reason.message.startswith(expected)
            for job in jobs
        )
    )
    assert str(project) not in fleet.manager.weir("why", jobs[0], user="ana") + fleet.manager.weir(
        "jobs", user="ana"
    )
    fleet.touch("go")
    assert all(job.succeeded for job in fleet.cluster.wait(jobs, timeout=60))


def test_an_array_that_runs_elsewhere_outlasts_three_sound_nodes_losing_their_mount(site, project):
    fleet = Fleet(site, 4, offers=("--cpus", 1))
    wait = (
        f"echo >> {site.folder}/began; until [ -e {site.folder}/go-$(hostname) ]; "
        "do sleep 0.05; done"
    )
    job = fleet.cluster.submit(["sh", "-c", wait], cwd=project, array="1-30")
    eventually(lambda: len(fleet.lines("began")) == 4)
    for node in fleet.nodes[:3]:
        lose_mount(node)
        fleet.touch(f"go-{node.name}")
    eventually(lambda: fleet.cluster.job(job).tasks["succeeded"] == 3)
    eventually(
        lambda: (fleet.manager.home / "weir.log").read_text().count("cannot start a job") == 3
    )
    fleet.touch("go-n4")
    assert fleet.cluster.wait(job, timeout=60).succeeded


@pytest.mark.parametrize("bad", [{3}, set(range(3, 15))])
def test_tasks_that_start_nowhere_fail_alone_and_hold_up_no_others(site, bad):
    fleet = Fleet(site, 2, offers=("--cpus", 1))
    busy = fleet.submit(UNTIL_GO, labels={"is": "n2"})
    job = fleet.cluster.submit(
        ["{}"], lines=["missing" if task in bad else "true" for task in range(20)], cwd="/"
    )
    if len(bad) == 1:
        eventually(lambda: fleet.cluster.job(job).tasks["succeeded"] == 19, 20)
    fleet.touch("go")
    tasks = fleet.cluster.wait([job, busy], timeout=25)[0].tasks
    assert (tasks["succeeded"], tasks["failed"]) == (20 - len(bad), len(bad))


def test_draining_the_sound_nodes_does_not_hand_the_queue_to_a_broken_one(site, project):
    fleet = Fleet(site, 2)
    lose_mount(fleet.nodes[0])
    fleet.manager.weir("node", "drain", "n2")
    jobs = [
        fleet.cluster.submit(["true"], cwd=project, array=array) for array in (None, None, "1-20")
    ]
    eventually(
        lambda: all(
            (reason := fleet.cluster.job(job).reason) and reason.code == "other_node"
            for job in jobs
        )
    )
    assert "it could not start its last" in fleet.cluster.nodes()[0]["reason"]
    fleet.manager.weir("node", "resume", "n2")
    assert all(job.succeeded for job in fleet.cluster.wait(jobs, timeout=20))


def test_a_mistyped_program_is_not_blamed_on_a_node_that_also_lacks_the_folder(site, project):
    fleet = Fleet(site, 3)
    lose_mount(fleet.nodes[2])
    job = fleet.cluster.wait(fleet.cluster.submit(["pyhton"], cwd=project), timeout=30)
    assert job.exit_code == 127 and job.reason.message.startswith("cannot run `pyhton`")
    assert "elsewhere: cannot enter the folder" in job.reason.message


def test_a_gang_starts_over_without_the_node_that_could_not_start_its_task(site, project):
    fleet = Fleet(site, 3, 'policy.grace = "0s"', offers=("--cpus", 1))
    lose_mount(fleet.nodes[1])
    job = fleet.cluster.submit(["sleep", "0.3"], cwd=project, gang=2)
    assert fleet.cluster.wait(job, timeout=60).succeeded
    assert sorted(node for node, state in attempts(fleet, job))[-1] == "n3"


@pytest.mark.parametrize("shape", [(), ("--array", "1-300"), ("--gang", 2), ("--retries", 2)])
def test_a_mistyped_program_fails_with_its_cause_once_every_node_has_said_so(site, shape):
    fleet = Fleet(site, 3, offers=("--cpus", 1))
    job = fleet.cluster.wait(int(fleet.manager.weir("submit", *shape, "pyhton")), timeout=60)
    assert (job.state, job.exit_code) == ("failed", 127) and "pyhton" in job.reason.message


def test_a_mistyped_program_does_not_wait_for_a_busy_node_once_three_sound_ones_have_refused(site):
    fleet = Fleet(site, 4, offers=("--cpus", 1))
    fleet.cluster.wait([fleet.submit("true", labels={"is": node.name}) for node in fleet.nodes])
    fleet.submit(UNTIL_GO, labels={"is": "n4"})
    assert "tried on 3 nodes" in refused(fleet.manager, "run", "pyhton")


@pytest.mark.parametrize("shape", [{}, {"array": "1-200"}, {"gang": 2}])
def test_a_retry_avoids_the_node_on_which_the_task_failed(site, shape):
    fleet = Fleet(site, 3, 'policy.grace = "0s"', offers=("--cpus", 1))
    job = fleet.submit('[ "$(hostname)" != n1 ] && sleep 0.02', retries=1, **shape)
    assert fleet.cluster.wait(job, timeout=90).succeeded
    assert {node for node, state in attempts(fleet, job) if state == "failed"} == {"n1"}


def test_retries_go_back_to_a_node_when_they_have_failed_on_all(site):
    fleet = Fleet(site, 2)
    job = fleet.submit('[ "$WEIR_ATTEMPT" = 4 ]', retries=3)
    assert fleet.cluster.wait(job, timeout=20).succeeded
    assert [node for node, _ in attempts(fleet, job)] == ["n1", "n2", "n1", "n2"]


def test_a_gang_does_not_meet_at_a_port_that_is_taken(lab):
    def port_of_a_gang():
        job = lab.cluster.submit(["sh", "-c", "echo $MASTER_PORT"], gang=2)
        assert lab.cluster.wait(job).succeeded
        return int(lab.cluster.logs(job, task=0))

    lab.up()
    # Later gangs would have the ports that follow.
    first = port_of_a_gang()
    taken = [20_000 + (first - 20_000 + offset) % 12_000 for offset in range(1, 40)]
    listeners = [socket.socket() for _ in taken]
    for listener, port in zip(listeners, taken, strict=True):
        listener.bind(("127.0.0.1", port))
        listener.listen()
    lab.restart()
    assert port_of_a_gang() not in taken
    for listener in listeners:
        listener.close()
