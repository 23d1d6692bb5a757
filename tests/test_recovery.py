"""Killing the job manager or the manager leaks no grant and repeats no launch."""

import random
import time
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import UNTIL_GO, until
from harness.hosts import eventually, is_alive

TASKS = 150
# It keeps no state of its own: the job's events say what has been launched.
RESUMABLE = f"""
    import weir_cluster as weir

    with weir.open_job("resumable", adopt=True) as job:
        job.request(3)
        todo, done, is_replaying = [str(n) for n in range({TASKS})], set(), True
        while len(done) < {TASKS}:
            holdings = job.holdings()
            while job.cursor < holdings.cursor:
                match next(job.events()):
                    case weir.Launched(name=name):
                        todo.remove(name)
                    case weir.Unstarted(name=name):
                        todo.append(name)
                    case weir.Exited(name=name):
                        done.add(name)
            empty = [grant for grant in holdings.grants if len(grant.tasks) < 2]
            task = ["sh", "-c", "echo $0 >> ran; sleep 0.05"]
            job.launch_all(
                weir.Launch(grant, [*task, name], name) for grant, name in zip(empty, todo)
            )
        print("finished", job.id)
""".replace(", is_replaying", "").replace(", set(), True", ", set()")


@pytest.mark.parametrize("seed", range(2))
def test_every_task_runs_once_through_kills_of_either_side(lab, seed):
    cluster, dice = lab.up(3), random.Random(seed)
    script = lab.script("manager.py", RESUMABLE)
    manager = lab.spawn(script)
    for progress in range(5, TASKS - 20, 12):
        eventually(lambda: len(lab.lines("ran")) >= progress)  # noqa: B023
        time.sleep(dice.uniform(0, 0.05))
        if dice.random() < 0.5:
            lab.restart()
        else:
            manager.kill()
            manager.wait()
            manager = lab.spawn(script)
    assert manager.communicate()[0] == "finished 1\n"
    assert sorted(map(int, lab.lines("ran"))) == list(range(TASKS))
    assert cluster.job(1).tasks["succeeded"] == TASKS and lab.is_empty()


def test_grants_tasks_and_the_cursor_outlive_the_manager(lab):
    cluster = lab.up()
    with cluster.open_job() as job:
        request = job.request(2)
        busy, idle = request.next_grant(), request.next_grant()
        job.launch(busy, ["sh", "-c", f"touch began; {UNTIL_GO[2]}; exit 7"], name="long")
        eventually(Path("began").exists)
        before, events = job.holdings(), list(job.events(timeout=0))
        lab.restart()
        assert job.holdings() == before
        assert [grant["id"] for grant in lab.agents_grants()] == [busy.id, idle.id]
        assert idle.run(["true"]).exit_code == 0
        lab.crash()
        Path("go").touch()
        lab.weir("up", "--detach")
        assert until(job, weir.Exited, lambda exit: exit.name == "long").exit_code == 7
        job.cursor = 0
        assert list(job.events(timeout=0))[: len(events)] == events


def test_a_job_manager_that_vanishes_loses_its_grants_when_its_lease_ends(lab):
    cluster = lab.up(1)
    manager = lab.spawn(
        lab.script(
            "manager.py",
            """
            import weir_cluster as weir
            with weir.open_job(lease=1) as job:
                job.request(1).next_grant().run(["sh", "-c", "echo $$ > pid; exec sleep 100"])
            """,
        )
    )
    pid = int(eventually(lambda: lab.lines("pid"))[0])
    waiting = cluster.submit(["true"])
    time.sleep(2)
    assert is_alive(pid)
    manager.kill()
    assert cluster.wait(1, timeout=10).reason.code == "lease_expired"
    assert cluster.wait(waiting).succeeded and not is_alive(pid) and lab.is_empty()


def test_a_grant_whose_supervisor_dies_is_recalled(lab):
    with lab.up().open_job() as job:
        grant = job.request(1).next_grant()
        assert grant.run(["sh", "-c", "kill -9 $PPID; sleep 100"]).reason.code == "lost"
        job.give_back(*until(job, weir.Recalled).grants)
        assert until(job, weir.Granted).grant.run(["true"]).exit_code == 0
