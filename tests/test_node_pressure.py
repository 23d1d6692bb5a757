"""A node that runs short of memory or process ids, and the cgroups that it leaves.

A cgroup with a limit stands in for a small machine. That takes cgroup v1; see test_cgroup_v2.py for
v2.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import UNTIL_GO, WEIR, skip_without
from harness.hosts import eventually, is_alive


def own_cgroup(controller):
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = [path for _, controllers, path in entries if controllers == controller]
    skip_without("root, and cgroup v1", os.geteuid() == 0 and paths)
    return Path(f"/sys/fs/cgroup/{controller}{paths[0]}")


@pytest.fixture
def small_machine():
    """Makes a cgroup with a limit, and gives the start of a command that runs in it."""
    made = []

    def make(controller, file, limit):
        made.append(own_cgroup(controller) / f"small-machine-{os.getpid()}")
        made[-1].mkdir()
        (made[-1] / file).write_text(limit)
        return ["sh", "-c", f'echo 0 > {made[-1]}/cgroup.procs && exec "$@"', "-"]

    def remove(cgroup):
        for folder, _, _ in os.walk(cgroup, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        return not cgroup.exists()

    yield make
    eventually(lambda: all(map(remove, made)))


def hold(mebibytes):
    """A shell line that keeps so much memory in one process until the test says go."""
    fill = f"dd if=/dev/zero bs={mebibytes}M count=1 2> /dev/null"
    return f"{fill} | (head -c 1 > /dev/null; touch held; {UNTIL_GO[2]})"


SWARM = f"for i in $(seq 20); do ({hold(30)}) & done; wait"


@pytest.mark.parametrize(
    ("bystander", "booking", "hog"),
    [
        pytest.param(150, {"cpus": 2}, SWARM, id="many small processes"),
        pytest.param(150, {"cpus": 2}, f"sleep 3; {SWARM}", id="many at once, after a quiet start"),
        pytest.param(
            380, {"cpus": 3}, hold(400), id="a fast allocator that is smaller than the bystander"
        ),
        pytest.param(200, {"cpus": 1}, SWARM, id="a bystander that is less far over its part"),
        pytest.param(
            380, {"cpus": 1, "mem": "400M"}, SWARM, id="a bystander that booked its memory"
        ),
    ],
)
def test_the_task_that_is_furthest_over_its_part_goes(small_machine, lab, bystander, booking, hog):
    inside = small_machine("memory", "memory.limit_in_bytes", "600M")
    subprocess.run([*inside, WEIR, "up", "--detach", "--cpus", "4"], check=True)
    innocent = lab.cluster.submit(["sh", "-c", hold(bystander)], **booking)
    eventually(Path("held").exists)

    guilty = lab.cluster.wait(lab.cluster.submit(["sh", "-c", hog], cpus=1), timeout=20)
    assert (guilty.state, guilty.reason.code) == ("failed", "out_of_memory")
    Path("go").touch()
    assert lab.cluster.wait(innocent, timeout=30).succeeded
    assert lab.cluster.nodes()[0]["resources"]["mem"] == 600 << 20


def test_a_supervisor_is_a_less_likely_victim_than_its_task(lab):
    cluster = lab.up()
    # The supervisor lends the task its score until the task has started.
    show = ["sh", "-c", "sleep 0.5; cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj"]
    for job in cluster.wait([cluster.submit(show), cluster.submit(show, mem="50M")]):
        supervisor, task = map(int, cluster.logs(job.id).split())
        assert supervisor < task


def test_one_users_tasks_together_leave_process_ids_for_others(small_machine, site):
    inside = small_machine("pids", "pids.max", "320")
    host = site.add("node")
    host.run(*inside, site.program, "up", "--detach", "--cpus", 4)
    notes = site.folder / "notes"
    notes.mkdir()
    notes.chmod(0o777)
    forker = f"""
        use POSIX; open(my $note, '>', "{notes}/started-$ENV{{WEIR_TASK}}");
        select(undef, undef, undef, 0.05) until -e "{notes}/go";
        while (defined(my $child = fork)) {{ pause() if $child == 0 }}
        open($note, '>', "{notes}/refused-$ENV{{WEIR_TASK}}"); pause();
    """
    host.weir("submit", "--array", "1-2", "--", "perl", "-e", forker, user="ana")
    eventually(lambda: len(list(notes.glob("started-*"))) == 2)
    (notes / "go").touch()
    eventually(lambda: len(list(notes.glob("refused-*"))) == 2)

    # That is half of the 320, less the eighth that is kept back.
    assert list(host.processes().values()).count("perl") == 140
    assert host.weir("run", "-n", "--", "sh", "-c", "id -un & wait", user="ben").strip() == "ben"


def test_a_deleted_homes_cgroups_are_swept_and_a_live_clusters_are_not(lab, released):
    parent = own_cgroup("memory")

    def weir_in(home, program, *arguments):
        environment = {**os.environ, "WEIR_HOME": str(lab.folder / home)}
        return subprocess.check_output([program, *arguments], env=environment, text=True)

    def idle_cluster(home, program):
        """Returns the pid of its supervisor, and the cgroup that this keeps between tasks."""
        weir_in(home, program, "up", "--detach")
        show = "echo $PPID; grep -om1 'weir-[0-9a-f]*$' /proc/self/cgroup"
        supervisor, name = weir_in(home, program, "run", "-n", "--", "sh", "-c", show).split()
        return int(supervisor), parent / name

    live = {"current": WEIR, "released": released}
    try:
        kept = [idle_cluster(home, program)[1] for home, program in live.items()]
        supervisor, abandoned = idle_cluster("deleted", WEIR)
        daemon = weir.Cluster(lab.folder / "deleted").status()["pid"]
        os.kill(supervisor, signal.SIGSTOP)
        for pid in (daemon, supervisor):
            os.kill(pid, signal.SIGKILL)
            eventually(lambda pid=pid: not is_alive(pid))
        shutil.rmtree("deleted")

        lab.up()
        assert not abandoned.exists()
        assert all(cgroup.exists() for cgroup in kept)
    finally:
        for home, program in live.items():
            weir_in(home, program, "down")
