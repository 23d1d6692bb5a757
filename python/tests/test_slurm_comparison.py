"""The same command lines, to real Slurm and to Weir."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import slurm_peer
import weir_cluster
from conftest import REPOSITORY, WEIR, skip_without

HELPERS = r"""
held_job() { id=$(sbatch --parsable -H "${@:2}") && squeue -h -j "$id" -o "$1" && scancel "$id"; }
held() { held_job "$@" --wrap true; }
held_script() { held_job "$@" script; }
script() { printf '%s\n' '#!/bin/sh' "$@" > script; }
ran() { rm -f log; sbatch -QW -o "$PWD/log" "$@"; local code=$?; cat log; return $code; }
soon() { for _ in {1..200}; do eval "$1" && return; sleep 0.1; done; echo "never: $1"; return 1; }
reaches() { soon "squeue -h -t all -j $1 -o '%T %r' | grep -qw $2"; }
recorded() { soon "sacct -nXP -j $1 -o partition | grep -q main"; }
ended() { recorded "$1" && soon "! sacct -nP -j $1 -o state | grep -qE 'RUNNING|PENDING'"; }
"""
LINES = [
    line
    for line in Path(__file__).with_name("slurm_lines.sh").read_text().splitlines()
    if line and not line.startswith("#")
]
# Ids of one width pad alike, and these are like no other number in the output.
FIRST_ID = 1101
MASKS = [
    # Whether real Slurm prints these depends on its timing.
    (
        r"^s(run|alloc): (Pending job|job \d+ (queued|has been)|Force Terminated|Job .* revoked).*\n",
        "",
    ),
    (r"(?<!\d)1[1-4]\d\d(?![\dM])", "<id>"),
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d|^\w{3} \w{3} \d\d \d\d:\d\d:\d\d \d{4}$", "<date>"),
    (r"(?<=\s)(00:00|0):[0-5]\d(?=\s)", "<time>"),
    (r"/(real|weir)\b", "/<folder>"),
]


def answers(folder, environment):
    Path(folder).mkdir()
    script = HELPERS + "".join(f'{{\n{line}\n}} 2>&1\necho "[$?]@@"\n' for line in LINES)
    output = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ).stdout.decode()
    for pattern, mask in MASKS:
        output = re.sub(pattern, mask, output, flags=re.MULTILINE)
    return output.split("@@\n")[:-1]


def ask_both():
    Path("config.toml").write_text(
        "".join(f'groups.{name}.members = ["root"]\n' for name in ("root", "a", "b"))
    )
    subprocess.run([WEIR, "up", "--detach", "--config=config.toml", "--cpus=4", "--mem=16G"], check=True)
    subprocess.run([WEIR, "slurm", "install", "bin"], check=True)
    cluster = weir_cluster.Cluster()
    for _ in range(1, FIRST_ID):
        cluster.submit(["true"], hold=True)
    subprocess.run([WEIR, "cancel", "--all"], check=True)
    ours = {**os.environ, "PATH": f"{Path.cwd()}/bin:/usr/bin:/bin"}
    with slurm_peer.started(4, accounts="a b", first_id=FIRST_ID, keep=300) as real:
        Path("answers.json").write_text(
            json.dumps(list(ThreadPoolExecutor().map(answers, ["real", "weir"], [real, ours])))
        )


def test_answers_agree_with_real_slurms_or_the_difference_is_listed(lab):
    skip_without(
        "root, and Slurm with its accounting",
        slurm_peer.is_available() and Path("/usr/sbin/slurmdbd").exists(),
    )
    network = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && exec "$@"'
    alone = ["unshare", "--net", "--uts", "sh", "-c", network, "sh", sys.executable, __file__]
    subprocess.run(alone, env={**os.environ, "PYTHONPATH": str(REPOSITORY / "bench")}, check=True)

    manual, wrong, agreed = (REPOSITORY / "docs/slurm.md").read_text(), [], 0
    for line, real, ours in zip(LINES, *json.loads(Path("answers.json").read_text()), strict=True):
        row = line.partition("# differs: ")[2]
        agreed += real == ours
        if (real == ours) == bool(row) or (row and f"\n| {row} |" not in manual) or "never: " in real:
            wrong.append(f"$ {line}\n--- Slurm\n{real}\n--- Weir\n{ours}\n")
    assert not wrong, "\n".join(wrong)
    assert agreed >= 100


if __name__ == "__main__":
    ask_both()
