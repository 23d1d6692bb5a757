"""Weir clusters to measure: the release binary with its defaults, in a home that is thrown away."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parents[2] / "target"))
WEIR, DRIVERS = TARGET / "release/weir", TARGET / "release/weir-bench"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


@dataclass(frozen=True)
class Build:
    """A `weir`, and the `weir-bench` that was built from the same source."""

    program: Path
    drivers: Path


THIS_BUILD = Build(WEIR, DRIVERS)


def drive(*arguments: object, build: Build = THIS_BUILD) -> Any:
    return json.loads(subprocess.check_output([build.drivers, *map(str, arguments)]))


@dataclass
class Weir:
    home: Path
    program: Path

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, "WEIR_HOME": str(self.home)}

    @property
    def pid(self) -> int:
        return int((self.home / "weir.pid").read_text())

    def __call__(self, *arguments: object) -> str:
        command = [str(self.program), *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"weir {arguments[0]}: {done.stderr}")
        return done.stdout

    def json(self, *arguments: object) -> Any:
        return json.loads(self(*arguments, "--json"))


@contextmanager
def started(*command: object, config: str = "", program: Path | None = None) -> Iterator[Weir]:
    # Not in /tmp, which may be memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="weir-bench-", dir=TARGET) as home:
        weir = Weir(Path(home), program or WEIR)
        (weir.home / "weir.toml").write_text(config)
        weir(*command, "--detach")
        try:
            yield weir
        finally:
            weir("down", "--cancel")


def group_name(group: int) -> str:
    """Ten to a level: departments, labs and teams."""
    return f"d{group // 100}/l{group // 10 % 10}/t{group % 10}"


@contextmanager
def with_stand_ins(
    nodes: int, cpus: int, groups: int, config: str = "", gpus: int = 0, build: Build = THIS_BUILD
) -> Iterator[tuple[Weir, Callable[[], object]]]:
    """A manager whose agents start no process, and a function that waits until all are back."""
    config += "".join(
        f'[groups."{group_name(group)}"]\nweight = {1 + group % 3}\n' for group in range(groups)
    )
    with started(
        "manager", "--listen", "127.0.0.1:0", config=config, program=build.program
    ) as weir:
        token = weir.json("token", "join")["token"]
        size = [f"--nodes={nodes}", f"--cpus={cpus}", f"--gpus={gpus}"]
        command = [str(build.drivers), "agents", f"--join={token}", *size]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as agents:

            def all_connected() -> None:
                if not (agents.stdout and agents.stdout.readline()):
                    raise RuntimeError("the stand-in agents have stopped")

            try:
                all_connected()
                yield weir, all_connected
                weir("cancel", "--all")
            finally:
                agents.kill()
