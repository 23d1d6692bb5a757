import sqlite3
from pathlib import Path

import pytest

from harness import clusters
from harness.fixtures import REPOSITORY, UNTIL_GO, WEIR
from harness.hosts import eventually


@pytest.fixture
def stand_ins():
    build = clusters.Build(WEIR, REPOSITORY / "target/debug/weir-bench")
    with clusters.with_stand_ins(nodes=200, cpus=4, groups=30, build=build) as (weir, _):
        yield weir


def test_groups_that_share_a_full_cluster_keep_their_grants_from_task_to_task(stand_ins):
    for group in range(30):
        stand_ins(
            "submit", "--hold", "--group", clusters.group_name(group), "--array", "1-1000", "true"
        )
    stand_ins("release", "--all")
    stand_ins("wait", "--all")
    store = sqlite3.connect(stand_ins.home / "weir.db")
    assert store.execute("SELECT count(*), max(attempt) FROM attempts").fetchone() == (30_000, 1)
    assert store.execute("SELECT next_grant FROM counters").fetchone()[0] < 10_000


def test_cancelling_thousands_of_jobs_starts_none_of_them(lab):
    cluster = lab.up(1)
    running = cluster.submit(UNTIL_GO, hold=True)
    waiting = [
        cluster.submit(["touch", "ran"], env={}, priority=-1, hold=True) for _ in range(4500)
    ]
    newest = cluster.submit(UNTIL_GO)
    cluster.release(running, *waiting)
    listed = [int(line.split()[0]) for line in lab.weir("jobs").splitlines()[1:]]
    assert listed == [running, *waiting, newest]
    lab.weir("cancel", "--all")
    jobs = cluster.wait(listed)
    assert [job.id for job in jobs if job.started_at] == [newest]
    assert {job.state for job in jobs} == {"cancelled"} and not Path("ran").exists()


def test_tasks_that_were_sent_ahead_make_way_for_a_group_that_arrives(lab):
    cluster = lab.up(4)
    flood = cluster.submit(["true"], group="a", array="1-1000000")
    eventually(lambda: cluster.job(flood).tasks["succeeded"] > 500)
    cluster.submit(UNTIL_GO, group="b", array="1-10")
    eventually(lambda: lab.held() == {"a": 2, "b": 2})
