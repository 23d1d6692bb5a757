"""Slurm jobs when something goes wrong, and what Weir's own commands then say of them."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness.fixtures import UNTIL_GO, WEIR, Fleet, skip_without
from harness.hosts import eventually

WAIT = UNTIL_GO[2]
SCAVENGERS = """
policy = { grace = "3s", reclaim_after = "1s" }
groups.scavengers = { weight = 0, preemptible = true }
groups.owners = {}
"""


def facts(text):
    """The rows of `weir job`."""
    rows = (line.partition("  ") for line in text.splitlines())
    return {name: value.strip() for name, _, value in rows}


def state_of(slurm, job):
    return slurm(f"sacct -XnP -j {job} -o state")


def preempt(lab):
    lab.weir("run", "-n", "--group", "owners", "--gpus", 1, "true")


def test_weirs_commands_show_the_script_its_folder_and_its_output(lab, slurm):
    lab.up()
    Path("work").mkdir()
    Path("train.sh").write_text(
        '#!/bin/sh\necho "out $1$SLURM_ARRAY_TASK_ID"; echo error >&2; exit 3\n'
    )
    slurm("sbatch -W -D work -o %x-%j.out -e errors train.sh 'a b'", code=3)
    shown = {
        "command": f"{lab.folder}/train.sh 'a b'",
        "folder": f"{lab.folder}/work",
        "output": f"{lab.folder}/work/train.sh-1.out",
    }
    assert shown.items() <= facts(lab.weir("job", 1)).items()
    assert shown.items() <= facts(lab.weir("why", 1)).items()
    assert lab.http("GET", "jobs/1")[1]["command"] == [f"{lab.folder}/train.sh", "a b"]
    assert lab.weir("logs", 1) == "out a b\nerror\n"
    assert lab.weir("logs", 1, "--stderr") == "error\n"

    slurm("sbatch -W -a 4,7 train.sh", code=3)
    assert lab.weir("logs", 2) == "out 4\nerror\nout 7\nerror\n"
    assert lab.weir("logs", 2, "--task", 7) == "out 7\nerror\n"
    kept = slurm("sbatch -W --parsable -o /dev/stdout --wrap 'echo kept'")
    assert lab.weir("logs", kept) == "kept\n"
    Path("slurm-2_7.out").unlink()
    os.mkfifo("slurm-2_7.out")
    assert "slurm-2_7.out: it is not a regular file" in lab.weir(
        "logs", 2, "--task", 7, check=False
    )


def test_logs_follows_a_script_from_the_queue_to_its_end(lab, slurm):
    lab.up()
    slurm('sbatch -H --wrap "$1"', f"echo first; {WAIT}; echo last")
    follower = lab.spawn([WEIR, "logs", "-f", "1"])
    slurm("scontrol release 1")
    assert follower.stdout.readline() == "first\n"
    Path("go").touch()
    assert follower.communicate(timeout=30)[0] == "last\n" and follower.returncode == 0


@pytest.mark.parametrize(
    ("options", "cause", "ending"),
    [
        ("-o nowhere/log --wrap true", "nowhere/log: No such file or directory", "0:53"),
        ("-D nowhere -o $PWD/log --wrap true", "nowhere': No such file or directory", "0:53"),
        ("-i nothing --wrap true", "nothing: No such file or directory", "0:53"),
        ("<<< '#!/no/python'", "bad interpreter(/no/python)", "2:0"),
    ],
)
def test_a_script_that_cannot_start_has_its_true_cause(lab, slurm, options, cause, ending):
    lab.up()
    slurm(f"! sbatch -W {options}")
    assert cause in lab.weir("why", 1) and cause in facts(lab.weir("job", 1))["reason"]
    assert slurm("sacct -XnP -j 1 -o state,exitcode") == f"FAILED|{ending}"
    if "nowhere" in options:
        assert cause in lab.weir("logs", 1, check=False)


@pytest.mark.parametrize("options", ["-D data", "-o data/%a.out"])
def test_scripts_leave_a_node_that_lacks_their_folder_and_count_no_restart(site, options):
    fleet = Fleet(site, 2)
    (site.folder / "data/inner").mkdir(parents=True)
    fleet.nodes[0].run("mount", "-t", "tmpfs", "none", site.folder / "data")
    fleet.manager.weir("slurm", "install", site.folder / "bin")
    script = f'echo "$SLURMD_NODENAME [$SLURM_RESTART_COUNT]" >> {site.folder}/runs'
    line = (
        f"cd {site.folder}; bin/sbatch -W -a 1-6 {options.replace('data', 'data/inner')} "
        f"--wrap '{script}'"
    )
    fleet.manager.run("bash", "-c", line)
    assert fleet.lines("runs") == ["n2 []"] * 6


def test_a_job_of_two_nodes_leaves_one_that_lacks_its_folder(site):
    fleet = Fleet(site, 3)
    (site.folder / "data/inner").mkdir(parents=True)
    fleet.nodes[0].run("mount", "-t", "tmpfs", "none", site.folder / "data")
    fleet.manager.weir("slurm", "install", site.folder / "bin")
    script = 'echo "$SLURM_JOB_NODELIST [$SLURM_RESTART_COUNT]"'
    sbatch = [
        site.folder / "bin/sbatch",
        "-W",
        "-N2",
        "-D",
        site.folder / "data/inner",
        "-o",
        "log",
    ]
    fleet.manager.run(*sbatch, "--wrap", script)
    assert fleet.lines("data/inner/log") == ["n[2-3] []"]
    assert fleet.manager.weir("logs", "1") == "n[2-3] []\n"


def test_a_script_that_hangs_on_its_output_file_ends_at_a_cancel(lab, slurm):
    lab.up(4, 'policy.grace = "10m"')
    os.mkfifo("log")
    slurm("sbatch -o log --wrap true")
    eventually(lambda: state_of(slurm, 1) == "RUNNING")
    slurm("scancel 1")
    eventually(lab.is_empty)


def test_paths_commands_and_variables_may_have_any_bytes(lab, slurm):
    lab.up()
    odd = b"caf\xe9 a\nb"
    os.mkdir(odd)
    Path(os.fsdecode(odd + b"/job\xff")).write_bytes(
        b"#!/bin/sh\n#SBATCH -e err\xfe%j\n"
        b'printf "%s|" "$PWD" "$SLURM_SUBMIT_DIR" "$TMPDIR" "$A" "$1"; srun -o step\xfd%t pwd\n'
    )
    slurm(
        r"""cd caf*; export TMPDIR=$PWD
        sbatch -W -o $'out\xfc' --export=ALL,A=$'\xfb' job* $'\xfa' &&
        sbatch -W -D "$PWD" --wrap $'touch \xf9'"""
    )
    folder = os.fsencode(lab.folder) + b"/" + odd
    written = {name: Path(os.fsdecode(odd + b"/" + name)).read_bytes() for name in os.listdir(odd)}
    assert written[b"out\xfc"] == b"|".join([folder, folder, folder, b"\xfb", b"\xfa", b""])
    assert written[b"step\xfd0"] == folder + b"\n"
    assert written[b"err\xfe1"] == written[b"\xf9"] == b""
    assert subprocess.check_output([WEIR, "logs", "1"]) == written[b"out\xfc"]


def test_a_script_is_a_file_that_it_can_submit_again_and_none_is_left(lab, slurm):
    lab.up()
    Path("job.sh").write_text(
        '#!/bin/sh\nrealpath "$0" >> paths\n[ '
        f'-z "$1" ] && exec sbatch "$(realpath "$0")" again\n{WAIT}\n'
    )
    slurm("sbatch -W job.sh")
    eventually(lambda: len(lab.lines("paths")) == 2)
    ended, running = map(Path, lab.lines("paths"))
    assert not ended.parent.exists() and running.read_text() == Path("job.sh").read_text()

    os.utime(running.parent, (0, 0))
    slurm("sbatch -W --wrap true")
    assert running.exists()
    slurm("scancel -s KILL 2")
    eventually(lab.is_empty)
    slurm("sbatch -W --wrap true")
    assert not running.parent.exists()


@pytest.mark.parametrize(
    ("script", "step"), [("$hog", "1.batch"), ("$hog; sleep 100", "1.batch"), ("srun $hog", "1.0")]
)
def test_the_log_says_that_memory_ran_out(lab, slurm, script, step):
    skip_without("a memory cgroup", "memory" in lab.up().nodes()[0]["enforced"])
    slurm(f"! hog='tail /dev/zero' sbatch -W --mem 80M -o log --wrap '{script}'")
    assert f"oom-kill event(s) in StepId={step}." in Path("log").read_text()
    slurm("! sbatch -W --mem 80M -o log --wrap false")
    assert lab.lines("log") == []


@pytest.mark.parametrize(
    "command", ["sbatch -W --no-requeue --wrap", "srun sh -c", "salloc -K sh -c"]
)
def test_a_job_that_is_not_requeued_can_still_be_preempted(lab, slurm, command):
    lab.up(4, SCAVENGERS, "--gpus", 1)
    name, *rest = command.split()
    lab.spawn([name, "-A", "scavengers", "--gpus", "1", *rest, "echo >> began; exec sleep 100"])
    eventually(lambda: lab.lines("began"))
    lab.spawn([WEIR, "run", "-n", "--group", "owners", "--gpus", "1", "touch", "served"])
    eventually(Path("served").exists)
    eventually(lambda: state_of(slurm, 1) == "PREEMPTED")
    assert len(lab.lines("began")) == 1


@pytest.mark.parametrize(
    ("options", "script"),
    [("--signal=B:USR2@90", ". ./listen"), ("--signal=USR2@90 -a 1 -t 10", "srun sh listen")],
)
def test_the_warning_comes_at_a_preemption_and_not_at_a_cancel(lab, slurm, options, script):
    lab.up(4, SCAVENGERS, "--gpus", 1)
    Path("listen").write_text(
        'trap "" TERM; trap "echo >> saved; exit" USR2; echo >> began; while :; do sleep 0.1; done'
    )
    slurm(f"sbatch -A scavengers --gpus 1 -o log {options} --wrap '{script}'")
    eventually(lambda: lab.lines("began"))
    preempt(lab)
    assert len(lab.lines("saved")) == 1 and "DUE TO PREEMPTION" in Path("log").read_text()
    eventually(lambda: len(lab.lines("began")) == 2)
    slurm("scancel 1")
    eventually(lab.is_empty)
    assert len(lab.lines("saved")) == 1


def test_kill_on_bad_exit_kills_a_task_that_outlasts_the_grace_period(lab, slurm):
    lab.up(4, 'policy.grace = "1s"')
    task = "[ $SLURM_PROCID = 0 ] && { until [ -e up ]; do sleep .1; done; exit 3; }"
    task += '; trap "touch told" TERM; touch up; while :; do sleep .1; done'
    slurm('srun -n2 -K sh -c "$1"', task, code=137)
    assert Path("told").exists()


def test_a_job_from_inside_another_has_none_of_its_variables(lab, slurm):
    lab.up(8, "", "--gpus", 2)
    outer = "-a 3 -n2 --gpus 2 --gpu-bind=single:1 --mem-per-gpu 10 --open-mode=append -O"
    inner = "sbatch -W -o inner --wrap env; salloc -Q env > allocated"
    slurm(f"sbatch -W {outer} --wrap 'srun -n1 sh -c \"$0\"'".replace("$0", inner))
    for name in ("inner", "allocated"):
        names = {line.partition("=")[0] for line in lab.lines(name)}
        stale = (
            "SLURM_ARRAY",
            "SLURM_STEP",
            "SLURM_GPU",
            "SLURM_JOB_GPUS",
            "SLURM_MEM",
            "SLURM_NTASKS",
        )
        stale += ("SLURM_OPEN_MODE", "SLURM_OVERCOMMIT", "WEIR_STEP", "WEIR_SLURM", "WEIR_START")
        assert "SLURM_JOB_ID" in names and not [name for name in names if name.startswith(stale)]


def test_limits_and_a_usable_tmpdir_reach_scripts_and_steps(lab, slurm):
    lab.up()
    script = (
        "ulimit -Sn; ulimit -Ss 6000; srun --export=NONE sh -c 'ulimit -Ss'; dirname $(mktemp -u)"
    )
    slurm('ulimit -Sn 777; TMPDIR=$PWD/new sbatch -W -o log --export=TMPDIR --wrap "$1"', script)
    assert lab.lines("log") == ["777", "6000", f"{lab.folder}/new"] and Path("new").is_dir()
    slurm(
        "ulimit -Sn 777; TMPDIR=/proc/no sbatch -W -o log --propagate=NONE "
        "--wrap 'echo $TMPDIR; ulimit -Sn'"
    )
    unable, _, folder, open_files = lab.lines("log")
    assert (
        "Unable to create TMPDIR [/proc/no]" in unable and folder == "/tmp" and open_files != "777"
    )


def test_a_script_whose_variables_are_held_back_gets_a_logins(lab, slurm):
    lab.up()
    Path(".profile").write_text("echo welcome; export FROM_LOGIN=yes A=login PATH=/opt/tools:$PATH")
    line = (
        "HOME=$PWD SHELL=/bin/sh A=mine sbatch -W -o log {} "
        "--wrap 'echo \"[$FROM_LOGIN] $A\"; echo $PATH'"
    )
    slurm(line.format("--export=NONE"))
    assert lab.lines("log")[0] == "[yes] login"
    assert lab.lines("log")[1].startswith(f"{lab.folder}/bin:/opt/tools:")
    slurm(line.format("--get-user-env"))
    assert lab.lines("log")[0] == "[yes] mine"
    slurm(line.format(""))
    assert lab.lines("log")[0] == "[] mine"


def test_exclusive_takes_the_smallest_nodes_of_which_there_are_enough(site):
    fleet = Fleet(site, 2, offers=("--cpus", 4, "--gpus", 2))
    fleet.join(site.add("small"), "--cpus", 4, "--gpus", 1)
    fleet.manager.weir("slurm", "install", site.folder / "bin")
    show = ["--exclusive", "sh", "-c", "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"]
    srun = lambda *options: fleet.manager.run(site.folder / "bin/srun", *options, *show)  # noqa: E731
    assert srun("-N1") == "small 0\n"
    assert sorted(srun("-N2").splitlines()) == ["n1 0,1", "n2 0,1"]


def test_squeue_gives_the_start_that_time_limits_tell(lab, slurm):
    lab.up(1)
    slurm(f"sbatch -t 10 --wrap '{WAIT}'; sbatch -t 10 --wrap true")
    eventually(lambda: state_of(slurm, 1) == "RUNNING")
    start = slurm("SLURM_TIME_FORMAT=%s squeue --start -h -o %S")
    assert int(start) == pytest.approx(time.time() + 600, abs=90)
    assert "StartTime=Unknown" not in slurm("scontrol show job 2")


def test_an_administrators_hold_is_shown_and_kept_as_in_slurm(site):
    fleet = Fleet(site, 1)
    host, folder = fleet.manager, site.folder / "bin"
    host.weir("slurm", "install", folder)
    host.run(folder / "sbatch", "--begin=now+1hour", "--wrap", "true", user="ana")
    host.run(folder / "scontrol", "hold", "1")
    refusal = host.attempt(folder / "scontrol", "release", "1", user="ana")
    assert refusal.returncode == 1 and "Access/permission denied for job 1" in refusal.stderr
    assert host.run(folder / "squeue", "-h", "-o", "%r", user="ana") == "JobHeldAdmin\n"


def test_quit_on_interrupt_ends_a_step_that_ignores_the_signal(lab, slurm):
    lab.up()
    srun = lab.spawn(["srun", "--quit-on-interrupt", "sh", "-c", 'trap "" INT; echo up; sleep 100'])
    eventually(lambda: srun.stdout.readline() == "up\n")
    srun.send_signal(signal.SIGINT)
    assert srun.wait(timeout=30) == 137


@pytest.mark.parametrize("old_part", ["commands", "cluster"])
def test_jobs_run_between_this_release_and_the_last(lab, slurm, released, old_part):
    subprocess.run([released, "slurm", "install", "old"], check=True)
    if old_part == "cluster":
        subprocess.run([released, "up", "--detach", "--cpus=4", "--gpus=2"], check=True)
    else:
        lab.up(4, "", "--gpus", 2)
    folder = "old" if old_part == "commands" else "bin"
    script = f"{folder}/srun -l printenv CUDA_VISIBLE_DEVICES | sort"
    slurm(f"{folder}/sbatch -W --no-requeue -n2 --gpus-per-task 1 -o %x.log --wrap '{script}'")
    assert lab.weir("logs", 1) == "0: 0\n1: 1\n"
    assert facts(lab.weir("job", 1))["folder"] == str(lab.folder)
    assert json.loads(lab.weir("job", 1, "--json"))["state"] == "succeeded"


def test_steps_wait_for_their_own_manager_and_not_for_another_on_the_machine(site):
    host = site.add("host")
    script = """
        set -e
        weir slurm install bin
        export PATH=$PWD/bin:$PATH
        WEIR_HOME=$PWD/first weir up --detach --cpus 2
        WEIR_HOME=$PWD/first weir submit -- sleep 600
        export WEIR_HOME=$PWD/own
        weir up --detach --cpus 2
        sbatch -n2 --wrap '
            srun -n1 sh -c "touch began; until [ -e back ]; do sleep 0.05; done" &
            until [ -e down ]; do sleep 0.05; done
            srun -n1 true && wait $!'
        until [ -e began ]; do sleep 0.05; done
        kill -9 $(cat own/weir.pid)
        touch down
        sleep 2
        weir up --detach
        touch back
        weir wait 1 || cat slurm-1.out >&2
        weir job 1 --json > own.json
        WEIR_HOME=$PWD/first weir jobs --json > first.json
    """
    done = host.attempt("sh", "-c", f"PATH={site.program.parent}:$PATH; {script}")
    assert done.returncode == 0, done
    assert json.loads((site.folder / "own.json").read_text())["state"] == "succeeded", done
    assert len(json.loads((site.folder / "first.json").read_text())) == 1
