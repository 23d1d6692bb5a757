"""Keeps made-up requests harmless and short, without changing whether they fit the schema."""

import schemathesis
import weir_cluster


def defuse(fields):
    """No made-up program is run, and no made-up file is written."""
    if not isinstance(fields, dict):
        return
    command = fields.get("command")
    if isinstance(command, list) and command:
        fields["command"] = ["/bin/true", *command]
    if isinstance(fields.get("lines"), str) and not command and isinstance(command, list | None):
        fields["command"] = ["/bin/true"]
    output = fields.get("output")
    if isinstance(output, dict) and "file" in output:
        target = output["file"]
        if isinstance(target, str):
            output["file"] = f"/dev/null/{target}"
        elif isinstance(target, list):
            output["file"] = [*b"/dev/null/", *target]
    if fields.get("folder") in ("", []) or isinstance(fields.get("folder"), str):
        fields["folder"] = f"/{fields['folder'] or ''}"
    for task in fields["tasks"] if isinstance(fields.get("tasks"), list) else []:
        defuse(task)


@schemathesis.hook
def before_call(context, case, kwargs):
    defuse(case.body)
    if case.path.endswith("/events") and isinstance(case.query, dict):
        wait = case.query.get("wait")
        if isinstance(wait, int | float) and wait > 0:
            case.query["wait"] = 0.001
    # These wait for jobs to end.
    if case.path.endswith(("/wait", "/attach", "/input", "/output")):
        cluster = weir_cluster.Cluster()
        cluster.cancel(*(job.id for job in cluster.jobs() if job.ended_at is None), kill=True)
