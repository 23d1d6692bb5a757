"""What holds for one kind of job holds for the others: gates, signals, drains and steps."""

import contextlib
import signal
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import UNTIL_GO, Fleet, until
from harness.hosts import eventually, is_alive

SHORT_HISTORY = 'policy.keep_history = "1s"'
NOTE_PID_AND_SLEEP = 'echo $$ > "$0"; exec sleep 1000'


def post_job(lab, command, **fields):
    """Submits over HTTP, as the package has no gates or steps. Gives the status and the answer."""
    job = {"command": command, "folder": str(lab.folder), "environment": ["PATH=/usr/bin:/bin"]}
    return lab.http("POST", "jobs", {**job, **fields})


def submit(lab, command, **fields):
    _, answer = post_job(lab, command, **fields)
    assert "id" in answer, answer
    return answer["id"]


def submit_gated(lab, *conditions, **gate):
    """A job that makes the file `ran`. Each condition is a job and what it must have done."""
    gate["conditions"] = [{"job": job, "has": milestone} for job, milestone in conditions]
    return submit(lab, ["touch", "ran"], gate=gate)


def submit_doomed(lab):
    """A job that runs until `fail_and_forget` is called."""
    return submit(lab, ["sh", "-c", "until [ -e fail ]; do sleep 0.02; done; false"])


def fail_and_forget(lab, doomed):
    """Lets the job fail, and waits until it has left the history."""
    Path("fail").touch()
    eventually(lambda: lab.http("GET", f"jobs/{doomed}")[0] == 404)


def restart_and_try_gates(lab):
    """Once a newer job has passed its gate and run, the gates of older jobs have been tried."""
    lab.restart()
    submit(lab, ["touch", "tried"], gate={"not_before": 1})
    eventually(Path("tried").exists)


def launch_sleeper(lab, job, grant):
    """Gives the task's number and its process id."""
    pid_file = f"pid-{grant.id}"
    task = job.launch(grant, ["sh", "-c", NOTE_PID_AND_SLEEP, pid_file])
    return task, int(eventually(lambda: lab.lines(pid_file))[0])


def nodes_of_unrecalled_grants(job):
    return {grant.node for grant in job.holdings().grants if grant.deadline is None}


def test_a_failed_dependency_is_remembered_after_it_has_left_the_history(lab):
    cluster = lab.up(4, SHORT_HISTORY)
    doomed = submit_doomed(lab)
    gated = submit_gated(lab, (doomed, "succeeded"))
    fail_and_forget(lab, doomed)
    restart_and_try_gates(lab)
    assert not Path("ran").exists()
    assert cluster.job(gated).reason.code == "dependency_never"


def test_a_gate_for_any_job_waits_for_the_second_after_the_first_has_failed_and_gone(lab):
    cluster = lab.up(4, SHORT_HISTORY)
    doomed = submit_doomed(lab)
    running = cluster.submit(UNTIL_GO)
    gated = submit_gated(lab, (doomed, "succeeded"), (running, "succeeded"), any=True)
    fail_and_forget(lab, doomed)
    restart_and_try_gates(lab)
    assert not Path("ran").exists()
    assert cluster.job(gated).reason.code == "dependency"
    Path("go").touch()
    eventually(Path("ran").exists)


def test_a_condition_that_a_failure_met_stays_met_after_the_failed_job_has_gone(lab):
    cluster = lab.up(4, SHORT_HISTORY)
    doomed = submit_doomed(lab)
    running = cluster.submit(UNTIL_GO)
    gated = submit_gated(lab, (doomed, "not_succeeded"), (running, "succeeded"))
    fail_and_forget(lab, doomed)
    restart_and_try_gates(lab)
    assert cluster.job(gated).reason.code == "dependency"
    Path("go").touch()
    eventually(Path("ran").exists)


def test_an_opened_job_has_started_once_it_has_a_grant(lab):
    cluster = lab.up()
    with cluster.open_job() as job:
        gated = submit_gated(lab, (job.id, "started"))
        eventually(lambda: cluster.job(gated).reason.code == "dependency")
        job.request(1).next_grant()
        assert cluster.wait(gated, timeout=30).succeeded


def test_a_signal_reaches_the_tasks_of_an_opened_job(lab):
    with lab.up().open_job() as job:
        task, pid = launch_sleeper(lab, job, job.request(1).next_grant())
        change = {"action": {"signal": signal.SIGTERM}}
        assert lab.http("POST", f"jobs/{job.id}/tasks/change", change) == (200, {"changed": 1})
        assert until(job, weir.Exited).task == task
        assert not is_alive(pid)


def test_cancelling_one_task_of_an_opened_job_stops_it_and_no_other(lab):
    with lab.up().open_job() as job:
        request = job.request(2)
        spared, spared_pid = launch_sleeper(lab, job, request.next_grant())
        task, pid = launch_sleeper(lab, job, request.next_grant())
        change = {"tasks": str(task), "action": "cancel"}
        assert lab.http("POST", f"jobs/{job.id}/tasks/change", change) == (200, {"changed": 1})
        exited = until(job, weir.Exited)
        assert (exited.task, exited.state) == (task, "cancelled")
        assert not is_alive(pid) and is_alive(spared_pid)
        job.stop(spared)


def test_trading_grants_does_not_undo_a_drain(site):
    fleet = Fleet(site, 2, offers=("--cpus", 1))
    with fleet.cluster.open_job(cwd=site.folder) as job:
        request = job.request(2)
        grants = {grant.node: grant for grant in (request.next_grant(), request.next_grant())}
        fleet.manager.weir("node", "drain", "n2")
        assert until(job, weir.Recalled).grants == [grants["n2"].id]
        # The manager may refuse the trade, or take it and recall the grant again.
        with contextlib.suppress(weir.WeirError):
            job.answer_recall(keep=[grants["n2"]], give_up=[grants["n1"]])
        eventually(lambda: "n2" not in nodes_of_unrecalled_grants(job))
        with pytest.raises(weir.GrantGone):
            job.launch(grants["n2"], ["true"])


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"nodes": ["nowhere"]}, id="unknown_node"),
        pytest.param({"after": [999]}, id="unknown_dependency"),
        pytest.param({"resources": {"cpu": 64}}, id="larger_than_its_host"),
        pytest.param({"after": [1] * 10_001}, id="past_the_limit_on_dependencies"),
    ],
)
def test_a_refused_step_uses_up_no_step_number(lab, fault):
    cluster = lab.up()
    host = cluster.submit(UNTIL_GO)
    eventually(lambda: cluster.job(host).state == "running")
    note_number = ["sh", "-c", "echo $WEIR_STEP >> numbers"]
    assert cluster.wait(submit(lab, note_number, within={"job": host})).succeeded
    status, answer = post_job(lab, note_number, within={"job": host}, **fault)
    assert 400 <= status < 500, answer
    assert cluster.wait(submit(lab, note_number, within={"job": host})).succeeded
    assert lab.lines("numbers") == ["0", "1"]
