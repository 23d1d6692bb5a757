#!/usr/bin/env python3
"""A job manager that runs commands in up to four grants, and shrinks when they are recalled.

Usage: examples/job_manager.py [TASKS]
"""

import sys
from collections import deque

import weir_cluster as weir

count = int(sys.argv[1]) if len(sys.argv) > 1 else 12
todo, unfinished = deque(str(number) for number in range(count)), count

with weir.open_job("squares") as job:
    request = job.request(min(4, count), cpus=1)

    def feed(grant: int) -> None:
        """Starts the next task in a grant that is empty, or else returns it."""
        if not todo:
            return job.give_back(grant)
        try:
            job.launch(
                grant, ["sh", "-c", 'echo "$0 squared is $(($0 * $0))"', todo[0]], name=todo[0]
            )
            todo.popleft()
        except weir.GrantGone:
            job.give_back(grant)

    for event in job.events():
        match event:
            case weir.Granted(grant):
                feed(grant.id)
            case weir.Exited(grant, state="succeeded") if unfinished > 1:
                unfinished -= 1
                feed(grant)
            case weir.Exited(state="succeeded"):
                break
            case weir.Exited(reason=reason) if not reason or reason.code != "evicted":
                sys.exit(f"task {event.name} failed: {reason}")
            case weir.Exited(grant, name=str(name)) | weir.Unstarted(grant, name=str(name)):
                todo.append(name)
                request.set(min(4, unfinished))
                feed(grant)
            case weir.Ended(state):
                sys.exit(f"the job ended as {state}")

print(weir.logs(job.id), end="")
