"""What a job manager hears.

A `grant` is an id, except in `Granted`, and a `task` is the task's number.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from .records import Reason, State

if TYPE_CHECKING:
    from .job_manager import Grant


@dataclass(frozen=True)
class Granted:
    grant: Grant


@dataclass(frozen=True)
class Launched:
    grant: int
    task: int
    name: str | None


@dataclass(frozen=True)
class Exited:
    """Every process of the task has gone."""

    grant: int
    task: int
    name: str | None
    state: State
    exit_code: int | None
    reason: Reason | None
    started_at: float
    ended_at: float


@dataclass(frozen=True)
class Unstarted:
    """The task never started, and never will, so it is safe to launch it again."""

    grant: int
    task: int
    name: str | None


@dataclass(frozen=True)
class Recalled:
    """These take no new task. From the deadline on, each is taken back as soon as it is empty.

    If `forced`, their tasks have had SIGTERM, and get SIGKILL at the deadline.
    """

    grants: list[int]
    request: str
    deadline: float
    forced: bool


@dataclass(frozen=True)
class Released:
    grant: int
    cause: Literal["returned", "recalled", "evicted", "idle", "time_limit", "job_ended"]


@dataclass(frozen=True)
class Ended:
    state: State
    reason: Reason | None


Event = Granted | Launched | Exited | Unstarted | Recalled | Released | Ended
