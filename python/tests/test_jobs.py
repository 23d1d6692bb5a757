import os
import resource
import threading
from datetime import timedelta
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import UNTIL_GO
from harness.hosts import eventually


def test_submit_starts_a_cluster_and_wait_and_logs_follow_the_job(lab, capsys):
    job = weir.wait(
        weir.submit(
            ["sh", "-c", "echo out; echo err >&2; exit 3"], mem="64M", time_limit=timedelta(hours=1)
        )
    )
    assert "weir down" in capsys.readouterr().err
    assert (job.state, job.exit_code, job.reason.code, job.succeeded) == (
        "failed",
        3,
        "exit",
        False,
    )
    assert job.resources == {"cpu": 1, "mem": 64 << 20}
    assert [weir.logs(job.id, stream=stream) for stream in ("stdout", "stderr")] == [
        "out\n",
        "err\n",
    ]


def test_a_task_gets_the_callers_folder_environment_and_bytes(lab, monkeypatch):
    cluster = lab.up()
    monkeypatch.setenv("ODD", os.fsdecode(b"\xff $(x)"))
    job = cluster.submit(["sh", "-c", 'printf "%s|%s|%s" "$PWD" "$ODD" "$0"', b"\xfe"])
    assert cluster.wait(job).command[-1] == os.fsdecode(b"\xfe")
    assert b"".join(cluster.output(job)) == bytes(lab.folder) + b"|\xff $(x)|\xfe"


def test_arrays_lines_and_dependencies(lab):
    cluster = lab.up()
    first = cluster.submit(["sh", "-c", "echo $WEIR_TASK"], array=range(0, 10, 4))
    second = cluster.submit(["echo"], lines=["a b\r\n", "c"], after=[first])
    assert [job.succeeded for job in cluster.wait([first, second])] == [True, True]
    assert (cluster.logs(first), cluster.logs(first, task=4), cluster.logs(second)) == (
        "0\n4\n8\n",
        "4\n",
        "a b\nc\n",
    )
    assert [job.id for job in cluster.jobs(state="succeeded")] == [first, second]


def test_long_output_comes_whole(lab):
    cluster = lab.up()
    job = cluster.submit(["seq", "500000"])
    assert b"".join(cluster.output(job, follow=True)).split() == [
        b"%d" % n for n in range(1, 500001)
    ]


def test_wait_times_out_and_rides_out_a_restart(lab):
    cluster = lab.up()
    job = cluster.submit(UNTIL_GO)
    with pytest.raises(TimeoutError):
        cluster.wait(job, timeout=0.05)
    eventually(lambda: cluster.job(job).state == "running")
    threading.Timer(0.2, lambda: (lab.restart(), Path("go").touch())).start()
    assert cluster.wait(job).succeeded


def test_errors_name_the_cause_and_the_remedy(lab):
    with pytest.raises(weir.WeirError, match="no cluster.*weir up"):
        weir.wait(1)
    cluster = lab.up()
    for options, code, words in [
        ({"cpus": 99}, "cannot_fit", "99 CPUs.*4 CPUs"),
        ({"mem": "lots"}, "invalid", "lots.*512M"),
        ({"priority": "high"}, "invalid", "priority"),
        ({"after": [7]}, "not_found", "job 7"),
    ]:
        with pytest.raises(weir.WeirError, match=words) as caught:
            cluster.submit(["true"], **options)
        assert caught.value.code == code
    with pytest.raises(TypeError, match="sh"):
        cluster.submit("echo hello")
    assert cluster.jobs() == []


def test_a_task_gets_the_programs_soft_limits(lab):
    cluster = lab.up()
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, usual[1]))
    try:
        jobs = [cluster.submit(["/bin/sh", "-c", "ulimit -Sn"], env=env) for env in (None, {})]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    cluster.wait(jobs)
    assert [cluster.logs(job) for job in jobs] == ["777\n", "777\n"]
