import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import weir_cluster as weir
from harness.fixtures import REPOSITORY, WEIR, skip_without
from harness.hosts import eventually

SQUARES = sorted(f"{n} squared is {n * n}" for n in range(12))


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_python_job_manager(lab):
    assert (
        sorted(output_of(sys.executable, REPOSITORY / "examples/job_manager.py").splitlines())
        == SQUARES
    )
    assert weir.wait(1).succeeded


def test_the_rust_job_manager(lab):
    lab.up()
    # `cargo test` has built it.
    assert "ran 12 tasks" in output_of(REPOSITORY / "target/debug/examples/job_manager")
    assert weir.wait(1).succeeded and sorted(weir.logs(1).splitlines()) == SQUARES


def test_the_executor(lab):
    assert output_of(sys.executable, REPOSITORY / "examples/pi.py") == "3.14\n"


def test_the_protocol_with_curl(lab):
    skip_without("curl and jq", shutil.which("curl") and shutil.which("jq"))
    lab.up()
    printed = [
        json.loads(line) for line in output_of(REPOSITORY / "examples/protocol.sh").splitlines()
    ]
    assert [line["type"] for line in printed if "type" in line] == [
        "granted",
        "exited",
        "released",
        "ended",
    ]
    assert weir.logs(1) == "hello\n"


def test_the_readme_gets_to_two_machines_and_two_groups(site):
    section = (REPOSITORY / "README.md").read_text().split("## Two machines")[1]
    start, use = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    first, second = site.add("first"), site.add("second")

    def typed(host, lines):
        return host.run("bash", "-ec", f"PATH={site.folder}:$PATH; {lines}", user="ana")

    typed(second, f"{typed(first, start).strip()} --detach")
    printed = typed(second, use)
    assert re.search(r"first +up.*second +up.*https://", printed, re.DOTALL), printed

    def shares():
        held = [group["held"]["cpu"] for group in json.loads(typed(first, "weir groups --json"))]
        return abs(held[1] / sum(held) - 2 / 3) < 0.07

    eventually(shares)
    for host in (second, first):
        typed(host, "weir down --cancel")


def test_the_deb_has_a_weir_that_runs_a_job(lab):
    skip_without("dpkg-dev", shutil.which("dpkg-shlibdeps"))
    environment = {**os.environ, "CARGO_TARGET_DIR": str(lab.folder)}
    package = subprocess.check_output(
        [REPOSITORY / "deploy/make-deb", WEIR], env=environment, text=True
    ).strip()
    subprocess.run(["dpkg-deb", "--extract", package, "root"], check=True)
    assert "libc6 (>=" in subprocess.check_output(
        ["dpkg-deb", "--field", package, "Depends"], text=True
    )
    assert (
        subprocess.check_output(["root/usr/bin/weir", "run", "--", "echo", "hello"]) == b"hello\n"
    )
    assert Path("root/lib/systemd/system/weir-agent.service").exists()
