"""Job managers that run as tasks."""

import json
from pathlib import Path

import weir_cluster as weir
from harness.fixtures import UNTIL_GO
from harness.hosts import eventually

TWO_WORKERS = """
    import os, time
    import weir_cluster

    def note(line):
        with open("log", "a") as log:
            print(line, file=log)

    note(1)
    with weir_cluster.Executor(max_workers=2) as pool:
        list(pool.map(time.sleep, [0.3, 0.3]))
    note(-1)
"""


def test_hard_case_15_job_managers_leave_room_for_their_workers(lab):
    cluster = lab.up(4, "", "--mem", "64G")
    script = lab.script("manager.py", TWO_WORKERS)
    jobs = [cluster.submit(script, mem="1G", job_manager=True, hold=True) for _ in range(6)]
    cluster.release(*jobs)
    assert cluster.job(jobs[-1]).reason.code == "job_managers"
    assert all(job.succeeded for job in cluster.wait(jobs, timeout=120))
    changes = list(map(int, lab.lines("log")))
    assert len(changes) == 12 and max(sum(changes[:end]) for end in range(12)) <= 2


def test_undeclared_job_managers_that_would_deadlock_are_told_what_to_do(lab):
    cluster = lab.up(2)
    script = """
        import os, time
        import weir_cluster
        open(f"{os.environ['WEIR_TASK']}.up", "w")
        while not (os.path.exists("1.up") and os.path.exists("2.up")):
            time.sleep(0.01)
        with weir_cluster.Executor(max_workers=1) as pool:
            pool.submit(int).result()
    """
    job = cluster.wait(cluster.submit(lab.script("manager.py", script), array="1-2"), timeout=60)
    assert (job.tasks["succeeded"], job.tasks["failed"]) == (1, 1)
    assert "--job-manager" in cluster.logs(job.id)


def test_its_credentials_reach_only_its_own_job_and_end_with_it(lab):
    cluster = lab.up()
    other, opened = cluster.submit(UNTIL_GO, group="b"), cluster.open_job(group="a")
    own = cluster.submit(
        ["sh", "-c", f"echo $WEIR_TOKEN > token; {UNTIL_GO[2]}"], group="a", job_manager=True
    )
    (token,) = eventually(lambda: lab.lines("token"))
    inside = weir.Cluster(token=token)

    def status(method, path, body=None, token=token):
        return lab.http(method, path, body, authorization=f"Bearer {token}")[0]

    child = inside.open_job()
    child.launch(child.request(1).next_grant(), ["sleep", "100"])
    assert child.group == "a" and inside.job(own).state == "running"
    assert json.loads(lab.weir("job", child.id, "--json"))["parent"] == own
    for method, path, body in [
        ("GET", "jobs", None),
        ("GET", f"jobs/{other}", None),
        ("GET", f"jobs/{other}/output", None),
        ("GET", f"jobs/{opened.id}/events", None),
        ("PUT", f"jobs/{opened.id}/requests/x", {"count": 1}),
        ("POST", f"jobs/{opened.id}/close", {}),
        ("POST", "jobs", {"command": ["true"], "folder": "/"}),
        ("POST", "jobs/open", {"group": "b"}),
        ("POST", "jobs/change", {"jobs": {"ids": [child.id, other]}, "action": "cancel"}),
        ("POST", "jobs/change", {"jobs": {"all": True}, "action": "cancel"}),
        ("POST", "jobs/wait", {"jobs": {"ids": [other]}, "timeout": 0}),
        ("POST", "cluster/stop", {"cancel": True}),
        ("GET", "agent", None),
    ]:
        assert status(method, path, body) == 403, path
    assert inside.open_job("opened", adopt=True).id == child.id
    prefix, grant, signature = token.split(".")
    for forged in ("", "nonsense", f"{prefix}.{int(grant) - 1}.{signature}", f"{prefix}.{grant}."):
        assert status("GET", "cluster", token=forged) == 401
    Path("go").touch()
    assert cluster.wait(child.id).state == "cancelled"
    assert status("GET", "cluster") == 401
    opened.close()


def test_a_retried_job_manager_adopts_its_tasks_and_its_token_is_not_passed_on(lab):
    cluster = lab.up()
    script = """
        import os
        import weir_cluster as weir
        with weir.open_job("mine", adopt=True) as job:
            if not job.adopted:
                grant = job.request(1).next_grant()
                job.launch(grant, ["sh", "-c", 'sleep 1; echo "[$WEIR_TOKEN]" >> ran'])
                os._exit(1)
    """
    assert cluster.wait(
        cluster.submit(lab.script("manager.py", script), job_manager=True, retries=1)
    ).succeeded
    assert lab.lines("ran") == ["[]"] and [job.state for job in cluster.jobs()] == ["succeeded"] * 2


def test_an_attempt_is_not_kept_waiting_by_the_job_of_the_one_that_died(lab):
    cluster = lab.up(2)
    script = """
        import os, weir_cluster
        with weir_cluster.Executor() as pool:
            list(pool.map(abs, range(10)))
            if os.environ["WEIR_ATTEMPT"] == "1":
                os._exit(1)
    """
    job = cluster.submit(lab.script("manager.py", script), job_manager=True, retries=1)
    assert cluster.wait(job, timeout=20).succeeded


def test_an_executor_that_has_no_calls_yet_keeps_its_room_free_of_other_managers(lab):
    cluster = lab.up(4)
    script = f"""
        import subprocess, weir_cluster
        with weir_cluster.Executor(cpus=3) as pool:
            open("opened", "w")
            subprocess.run({UNTIL_GO})
            pool.submit(int).result()
    """
    jobs = [cluster.submit(lab.script("manager.py", script), job_manager=True) for _ in range(2)]
    eventually(Path("opened").exists)
    assert cluster.job(jobs[1]).reason.code == "job_managers"
    Path("go").touch()
    assert all(job.succeeded for job in cluster.wait(jobs, timeout=30))
