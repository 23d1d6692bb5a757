import json
import shutil
import subprocess
import sys

import weir_cluster as weir
from conftest import REPOSITORY, skip_without

SQUARES = sorted(f"{n} squared is {n * n}" for n in range(12))


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_python_job_manager(lab):
    assert sorted(output_of(sys.executable, REPOSITORY / "examples/job_manager.py").splitlines()) == SQUARES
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
    printed = [json.loads(line) for line in output_of(REPOSITORY / "examples/protocol.sh").splitlines()]
    assert [line["type"] for line in printed if "type" in line] == ["granted", "exited", "released", "ended"]
    assert weir.logs(1) == "hello\n"
