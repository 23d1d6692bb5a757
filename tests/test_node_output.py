"""One user's output takes no other's room on a node, and output not kept fails no task."""

import json
import os
import shutil
import time

from harness.fixtures import Fleet
from harness.hosts import eventually

MIB = 1 << 20
UNTIL_GO = "while [ ! -e go ]; do sleep 0.02; done"


def fleet_on_small_disk(site, mount_options, config=""):
    fleet = Fleet(site, 0, config)
    node = site.add("n1")
    node.run("mount", "-t", "tmpfs", "-o", f"mode=711,{mount_options}", "tmpfs", node.inner_home)
    fleet.nodes.append(fleet.join(node, "--cpus", 4))
    return fleet


def submit(fleet, user, script, *options):
    return int(fleet.manager.weir("submit", *options, "--", "sh", "-c", script, user=user))


def finish(fleet, job):
    """Waits for a job that must succeed, and says whether its output was cut."""
    ended = fleet.cluster.wait(job, timeout=60)
    assert ended.succeeded, ended.reason
    return ended.usage.get("output_cut", False)


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


def test_past_the_floor_the_heavy_writer_is_cut_and_the_light_one_goes_on(site):
    fleet = fleet_on_small_disk(site, "size=40m")
    (n1,) = fleet.nodes
    training = submit(fleet, "ben", f"seq 5000; {UNTIL_GO}; seq 5000")
    flood = submit(fleet, "ana", "yes | head -c 10M", "--array", "1-12")
    assert finish(fleet, flood)
    assert "min_free_disk" in fleet.cluster.logs(flood, task=12, stream="stderr")
    assert 3 * MIB < shutil.disk_usage(n1.home).free < 5 * MIB

    # An attached task's reader gets everything, though none of it goes on the disk.
    assert fleet.manager.weir("run", "seq", 1_000_000, user="ana") == numbers(1_000_000)
    assert shutil.disk_usage(n1.home).free > 3 * MIB

    fleet.touch("go")
    assert not finish(fleet, training) and fleet.cluster.logs(training) == 2 * numbers(5000)
    assert fleet.states() == {"n1": "up"}


def test_one_users_many_files_leave_inodes_for_others(site):
    fleet = fleet_on_small_disk(site, "size=100m,nr_inodes=300")
    assert finish(fleet, submit(fleet, "ana", "seq 1000", "--array", "1-350"))
    light = submit(fleet, "ben", "seq 1000")
    assert not finish(fleet, light) and fleet.cluster.logs(light) == numbers(1000)


def test_a_task_outlives_a_disk_that_something_else_fills(site):
    fleet = fleet_on_small_disk(site, "size=10m")
    (n1,) = fleet.nodes
    # A supervisor tries the disk again a second after it has failed.
    until_freed = "while [ ! -e freed ]; do sleep 0.02; done; sleep 1.1"
    script = f"seq 1000; {UNTIL_GO}; seq 100000; {until_freed}; echo last"
    job = submit(fleet, "root", script)
    eventually(lambda: fleet.cluster.logs(job) == numbers(1000))
    n1.attempt("cp", "/dev/zero", n1.inner_home / "filler")
    fleet.touch("go")
    eventually(lambda: "output was dropped here" in fleet.cluster.logs(job))
    (n1.home / "filler").unlink()
    fleet.touch("freed")
    assert finish(fleet, job)
    kept = fleet.cluster.logs(job)
    assert kept.startswith(numbers(1000)) and kept.endswith("\nlast\n")


def test_a_user_at_the_bound_is_cut_until_their_output_is_purged(site):
    fleet = Fleet(site, 1, 'policy.max_output_per_user = "2M"')
    (n1,) = fleet.nodes
    flood = submit(fleet, "ana", "yes | head -c 1M", "--array", "1-6")
    assert finish(fleet, flood)
    kept = sum(file.stat().st_size for file in (n1.home / f"agent/logs/{flood}").iterdir())
    assert 1.8 * MIB < kept < 2.2 * MIB
    assert not finish(fleet, submit(fleet, "ben", "seq 50000"))

    n1.kill("agent")
    n1.weir("agent", "--detach")
    late = submit(fleet, "ana", "yes | head -c 1M")
    assert finish(fleet, late) and "max_output_per_user" in fleet.cluster.logs(
        late, stream="stderr"
    )

    # The node is away at the purge, and hears of it when it is back.
    n1.kill("agent")
    fleet.cluster.purge(flood, late)
    n1.weir("agent", "--detach")
    eventually(lambda: not finish(fleet, submit(fleet, "ana", "seq 50000")))


def test_output_that_looks_old_by_the_nodes_clock_is_kept(lab):
    cluster = lab.up()
    job = cluster.wait(cluster.submit(["seq", "5000"])).id
    long_ago = time.time() - 10 * 365 * 86_400
    os.utime(f"home/node/logs/{job}", (long_ago, long_ago))
    # No job has this id, so its folder's going shows that the node has had its answer.
    stray = lab.folder / "home/node/logs/999"
    stray.mkdir()
    lab.restart()
    eventually(lambda: not stray.exists())
    assert cluster.logs(job) == numbers(5000)


def test_a_journal_and_the_supervisors_log_stay_short(lab):
    cluster = lab.up(1)
    log = lab.folder / "home/node/supervisors.log"
    log.write_bytes(b"a fault\n" * MIB)
    # Each exit has a kilobyte of output with it, so these would make a journal of 2 MiB.
    script = f"printf %1000s; [ $WEIR_TASK != 2000 ] || {{ echo > last; {UNTIL_GO}; exit 7; }}"
    job = cluster.submit(["sh", "-c", script], array="1-2000")
    eventually(lambda: lab.lines("last"), 120)
    assert (
        max(path.stat().st_size for path in (lab.folder / "home/node/slots").iterdir()) < 1.3 * MIB
    )
    eventually(lambda: log.stat().st_size < MIB)

    lab.restart()
    (lab.folder / "go").touch()
    cluster.wait(job, timeout=30)
    ended = json.loads(lab.weir("job", job, "--json"))
    assert (ended["tasks"]["succeeded"], ended["exit_code"]) == (1999, 7)


def test_a_task_that_prints_much_loses_nothing_after_tasks_that_printed_little(lab):
    cluster = lab.up(1)
    counts = [1, 1, 1, 100_000, 1, 1, 5000, 1]
    job = cluster.submit(["seq"], lines=map(str, counts))
    assert cluster.wait(job, timeout=30).succeeded
    assert cluster.logs(job) == "".join(
        f"{number}\n" for count in counts for number in range(1, count + 1)
    )
