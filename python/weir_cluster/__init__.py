"""The Python client of Weir, a fair-share cluster resource manager."""

from .cluster import Cluster, logs, open_job, submit, wait
from .errors import GrantGone, WeirError, WorkerLost
from .events import Ended, Event, Exited, Granted, Launched, Recalled, Released, Unstarted
from .executor import Executor
from .job_manager import Grant, Holdings, JobManager, Launch, Request
from .records import Job, Reason

__all__ = [
    "Cluster",
    "Ended",
    "Event",
    "Executor",
    "Exited",
    "Grant",
    "GrantGone",
    "Granted",
    "Holdings",
    "Job",
    "JobManager",
    "Launch",
    "Launched",
    "Reason",
    "Recalled",
    "Released",
    "Request",
    "Unstarted",
    "WeirError",
    "WorkerLost",
    "logs",
    "open_job",
    "submit",
    "wait",
]
