"""The limits on cgroup v2, in a virtual machine, as a host has its controllers in one version only."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from conftest import WEIR, skip_without


def test_v2_limits_hold_for_root_and_for_a_user_with_a_delegated_cgroup(tmp_path):
    kernel = os.environ.get("WEIR_TEST_KERNEL")
    tools = all(map(shutil.which, ["qemu-system-x86_64", "busybox", "cpio", "strip"]))
    skip_without("qemu, busybox, cpio and a kernel in WEIR_TEST_KERNEL", kernel and tools)
    root = tmp_path / "root"
    for folder in ("bin", "dev", "etc", "proc", "sys", "tmp"):
        (root / folder).mkdir(parents=True)
    for program in (WEIR, shutil.which("busybox")):
        subprocess.run(["strip", "-o", root / "bin" / Path(program).name, program], check=True)
        for library in re.findall(
            r"/\S+(?= \(0x)", subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        ):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    shutil.copy(Path(__file__).parent / "cgroup_v2_init.sh", root / "init")
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nana:x:1000:1000::/tmp:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nana:x:1000:\n")
    subprocess.run(
        "chmod -R 755 . && find . | cpio --quiet -o -H newc -R 0:0 > ../initrd",
        shell=True,
        cwd=root,
        check=True,
    )
    machine = ["qemu-system-x86_64", "-nographic", "-no-reboot", "-nic", "none", "-m", "512", "-cpu", "max"]
    boot = ["-kernel", kernel, "-initrd", tmp_path / "initrd", "-append", "console=ttyS0 loglevel=1 panic=-1"]
    console = subprocess.run(
        machine + boot,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=240,
    ).stdout
    for user in ("root", "ana"):
        assert re.findall(rf"= {user} (.*)", console) == [
            '"enforced":["memory","cpu","processes"]',
            "137 out_of_memory",
            f"50000 100000 {64 << 20}",
            "forks refused",
            "left 0",
            f"then {user}",
            "cgroups 0",
        ], console
