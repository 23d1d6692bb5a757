"""A virtual machine with cgroup v2, systemd and an NFS server, made of this machine's programs."""

import base64
import contextlib
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from harness.fixtures import REPOSITORY

SEARCH_PATH = "/lib/systemd:/usr/bin:/usr/sbin"
PROGRAMS = """
    systemd systemctl systemd-run systemd-journald journalctl systemd-logind loginctl
    systemd-user-runtime-dir systemd-shutdown dbus-daemon runuser unshare pgrep rpcbind rpc.mountd
    rpc.nfsd exportfs mount.nfs
"""
# Debian's own, so that logins, users' managers and the shutdown behave as they do on a real node.
SYSTEM_UNITS = """
    basic.target multi-user.target sysinit.target sockets.target shutdown.target umount.target
    final.target network-online.target remote-fs.target nss-user-lookup.target reboot.target
    systemd-reboot.service dbus.service dbus.socket systemd-journald.service systemd-journald.socket
    systemd-journald-dev-log.socket systemd-logind.service user.slice user@.service
    user-runtime-dir@.service
"""
USER_UNITS = (
    "basic.target default.target shutdown.target exit.target systemd-exit.service app.slice"
)
USERS = {"root": 0, "messagebus": 100, "_rpc": 101, "ana": 1000, "ben": 1001, "nobody": 65534}
# A command that takes longer than this has hung, however slow the emulation is.
COMMAND_SECONDS = 200


def find(program):
    return shutil.which(program, path=SEARCH_PATH)


def has_tools():
    return all(
        map(
            find,
            [*PROGRAMS.split(), "qemu-system-x86_64", "busybox", "mke2fs", "modprobe", "strip"],
        )
    )


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Disk:
    """The files of the machine's root file system."""

    def __init__(self, root):
        self.root = root
        for folder in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / folder).mkdir(parents=True)
            (root / folder).symlink_to(f"usr/{folder}")
        for folder in (
            "dev",
            "proc",
            "sys",
            "run",
            "tmp",
            "root",
            "home",
            "var/tmp",
            "var/lib/nfs/v4recovery",
        ):
            (root / folder).mkdir(parents=True)
        (root / "var/run").symlink_to("../run")

    def place(self, path):
        target = self.root / str(path).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def write(self, path, text):
        self.place(path).write_text(text)

    def copy(self, source, path=None):
        shutil.copy(source, self.place(path or source))

    def copy_libraries_of(self, program):
        listed = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        for library in re.findall(r"/\S+(?= \(0x)", listed):
            if not self.place(library).exists():
                self.copy(library)

    def add_system(self):
        modules = Path("/lib").glob("*/security/pam_*.so")
        pam = [path for path in modules if path.stem in ("pam_systemd", "pam_permit")]
        # Since version 255, systemd starts each command by way of a program of its own.
        for program in [
            *map(find, PROGRAMS.split()),
            find("busybox"),
            find("systemd-executor"),
            *pam,
        ]:
            if program:
                self.copy(program)
                self.copy_libraries_of(program)
        for applet in set(output_of("busybox", "--list").split()) - {"busybox", *PROGRAMS.split()}:
            self.place(f"/usr/bin/{applet}").symlink_to("busybox")
        for unit in SYSTEM_UNITS.split():
            self.copy(f"/lib/systemd/system/{unit}")
        for unit in USER_UNITS.split():
            self.copy(f"/usr/lib/systemd/user/{unit}")
        for path in (
            "/etc/netconfig",
            "/etc/protocols",
            "/etc/services",
            "/usr/share/dbus-1/system.conf",
        ):
            self.copy(path)
        for name in ("systemd1", "login1"):
            self.copy(f"/usr/share/dbus-1/system.d/org.freedesktop.{name}.conf")
        accounts = [f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n" for name, uid in USERS.items()]
        self.write("/etc/passwd", "".join(accounts))
        self.write("/etc/group", "".join(f"{name}:x:{uid}:\n" for name, uid in USERS.items()))
        self.write("/etc/hosts", "127.0.0.1 localhost\n")
        self.write("/etc/hostname", "node\n")
        self.write("/etc/machine-id", "1" * 32 + "\n")
        self.write("/etc/os-release", "ID=test\n")
        permit = "auth required pam_permit.so\naccount required pam_permit.so\n"
        for service in ("runuser-l", "systemd-user"):
            self.write(f"/etc/pam.d/{service}", f"{permit}session required pam_systemd.so\n")
        self.write("/etc/systemd/system.conf", "[Manager]\nDefaultTimeoutStopSec=10\n")
        self.write("/etc/systemd/logind.conf", "[Login]\nUserStopDelaySec=0\n")

    def add_modules(self, kernel):
        """Copies the modules for NFS, and lists them in the order in which they can be loaded."""
        version = next(kernel.glob("lib/modules/*")).name
        plan = output_of(
            find("modprobe"), "-d", kernel, "-S", version, "-D", "-a", "nfsd", "nfsv3", "nfsv4"
        )
        modules = dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.MULTILINE))
        for number, module in enumerate(modules):
            self.copy(module, f"/lib/modules/{number:02}-{Path(module).name}")

    def add_weir(self, programs):
        for name, program in programs.items():
            output_of("strip", "-o", self.place(f"/usr/bin/{name}"), program)
            self.copy_libraries_of(program)
        for unit in (REPOSITORY / "deploy").glob("*.service"):
            self.copy(unit, f"/lib/systemd/system/{unit.name}")

    def add_test_service(self):
        self.copy(Path(__file__).parent / "cgroup_v2_init.sh", "/usr/bin/serve-tests")
        self.write(
            "/lib/systemd/system/tests.service",
            "[Unit]\nWants=multi-user.target systemd-journald.service systemd-logind.service\n"
            "After=multi-user.target systemd-journald.service systemd-logind.service\n"
            "[Service]\nExecStart=serve-tests\nStandardOutput=tty\nOOMPolicy=continue\n",
        )


class Machine:
    """Runs shell commands in the machine, by way of its second serial port."""

    def __init__(self, folder, kernel, programs):
        """`kernel` is the unpacked package of one, and `programs` has builds of Weir by name."""
        self.kernel = next(kernel.glob("boot/vmlinuz-*"))
        self.image = folder / "disk"
        self.console = folder / "console"
        self.running = contextlib.ExitStack()
        disk = Disk(folder / "root")
        disk.add_system()
        disk.add_modules(kernel)
        disk.add_weir(programs)
        disk.add_test_service()
        output_of("chmod", "-R", "a+rX", disk.root)
        output_of(find("mke2fs"), "-q", "-t", "ext4", "-d", disk.root, self.image, "600M")
        shutil.rmtree(disk.root)

    def boot(self):
        ours, theirs = socket.socketpair()
        ours.settimeout(COMMAND_SECONDS)
        # Debian's cloud kernel has NVMe and ext4 built in, so it needs no initial RAM disk.
        kernel_line = "root=/dev/nvme0n1 rw init=/lib/systemd/systemd systemd.unit=tests.service"
        kernel_line += " console=ttyS0 quiet mitigations=off"
        options = f"""
            -nodefaults -no-reboot -display none -m 1024 -cpu max -kernel {self.kernel}
            -drive file={self.image},format=raw,if=none,id=disk,cache=unsafe
            -device nvme,drive=disk,serial=1
            -serial file:{self.console}
            -chardev socket,id=port,fd={theirs.fileno()} -serial chardev:port
        """
        command = ["qemu-system-x86_64", *options.split(), "-append", kernel_line]
        with ours, theirs:
            self.qemu = self.running.enter_context(
                subprocess.Popen(command, pass_fds=[theirs.fileno()])
            )
            self.running.callback(self.qemu.kill)
            self.port = self.running.enter_context(ours.makefile("rwb"))
        while not (line := self.port.readline()).startswith(b"ready"):
            assert line, self.console.read_text(errors="replace")

    def reboot(self):
        """qemu exits and is started again, as it runs several times slower after a reset."""
        self.run("(sleep 1; systemctl reboot) &")
        self.qemu.wait(COMMAND_SECONDS)
        self.running.close()
        self.boot()

    def close(self):
        self.running.close()
        self.image.unlink()

    def attempt(self, script, user="root"):
        """The exit code, and both streams together. A user gets no login session."""
        if user != "root":
            script = f"su {user} -c {shlex.quote(script)}"
        self.port.write(base64.b64encode(script.encode()) + b"\n")
        self.port.flush()
        code, _, output = self.port.readline().partition(b" ")
        assert code, self.console.read_text(errors="replace")
        return int(code), base64.b64decode(output).decode(errors="replace").strip()

    def run(self, script, user="root"):
        code, output = self.attempt(script, user)
        assert code == 0, "\n".join([script, output, self.attempt("journalctl --lines 30")[1]])
        return output
