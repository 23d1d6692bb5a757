"""`weir run` on a terminal, with its task on another host."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import struct
import termios

from harness.fixtures import Fleet


class Terminal:
    def __init__(self, command):
        self.pid, self.fd = pty.fork()
        if not self.pid:
            os.execvp(command[0], command)
        self.seen = ""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        while text not in self.seen:
            assert select.select([self.fd], [], [], 20)[0], self.seen
            self.seen += os.read(self.fd, 1 << 16).decode()
        self.seen = self.seen.partition(text)[2]

    def end(self):
        with contextlib.suppress(OSError):
            while select.select([self.fd], [], [], 20)[0] and os.read(self.fd, 1 << 16):
                pass
        assert termios.tcgetattr(self.fd)[3] & termios.ECHO, "it is left raw"
        os.close(self.fd)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def test_an_interactive_shell_has_a_terminal_with_its_size_and_keys(site):
    fleet = Fleet(site, 2)
    run = [site.program, "run", "--label", "is=n2", "env", "PS1=ready>", "bash", "--norc"]
    terminal = Terminal(fleet.nodes[0].command(*run, user="ana"))
    terminal.expect("ready>")
    terminal.type("echo $(hostname) $(stat -c %U $(tty)) $((6 * 7))\r")
    terminal.expect("n2 ana 42\r\n")
    fcntl.ioctl(terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
    terminal.type("until [ \"$(stty size)\" = '50 132' ]; do sleep 0.05; done\r")
    terminal.type("sh -c 'echo $((1 + 1))x; exec sleep 100'\r")
    terminal.expect("2x")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("kill -9 %1; sh -c 'echo $((2 + 1))x; exec sleep 100'\r")
    terminal.expect("3x")
    terminal.type("\x03")
    terminal.expect("ready>")
    terminal.type("exit 9\r")
    assert terminal.end() == 9


def test_ctrl_c_ends_a_command_whether_it_runs_or_waits(site):
    fleet = Fleet(site, 1)
    for options, word in [([], "began"), (["--hold"], "waiting"), (["--no-pty"], "began")]:
        terminal = Terminal(
            fleet.manager.command(
                site.program, "run", *options, "sh", "-c", "echo began; exec sleep 100"
            )
        )
        terminal.expect(word)
        terminal.type("\x03")
        assert terminal.end() == -signal.SIGINT
    assert all(job.ended_at for job in fleet.cluster.jobs())
    assert fleet.manager.weir(
        "run", "--pty", "sh", "-c", "test -t 0 && cat > /dev/null && seq 9999", stdin="text"
    ).endswith("9999\n")
