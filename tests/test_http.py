"""What holds for every call: keys, errors and limits."""

import json
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.hosts import eventually

JOB = {"command": ["true"], "folder": "/"}


def test_a_repeated_write_takes_effect_once_even_across_a_crash(lab):
    cluster = lab.up()
    writes = [
        ("POST", "jobs/open", {"folder": str(lab.folder)}),
        ("PUT", "jobs/1/requests/w", {"count": 2}),
        (
            "POST",
            "jobs/1/launch",
            {"tasks": [{"grant": 1, "command": ["sh", "-c", "echo >> ran"]}]},
        ),
        ("POST", "jobs/1/return", {"grants": [2]}),
        ("POST", "jobs", {**JOB, "hold": True}),
        ("POST", "jobs/change", {"jobs": {"ids": [2]}, "action": "release"}),
    ]

    def send_each(times):
        for key, write in enumerate(writes):
            with ThreadPoolExecutor(times) as threads:
                answers = [
                    threads.submit(lab.http, *write, idempotency_key=str(key)) for _ in range(times)
                ]
            yield {json.dumps(answer.result()) for answer in answers}

    first = list(send_each(8))
    assert all(len(answers) == 1 and min(answers).startswith("[200") for answers in first)
    eventually(lambda: lab.lines("ran"))
    lab.restart()
    assert list(send_each(1)) == first
    assert len(cluster.jobs()) == 2 and cluster.job(1).tasks["total"] == 1
    assert lab.http("GET", "jobs/1/grants")[1]["requests"][0]["request"]["count"] == 1


def test_a_key_is_for_one_request_and_a_refusal_does_not_use_it_up(lab):
    lab.up()
    assert (
        lab.http("POST", "jobs", {**JOB, "resources": {"cpu": 99}}, idempotency_key="k")[0] == 409
    )
    assert lab.http("POST", "jobs", JOB, idempotency_key="k")[0] == 200
    for path, body in [("jobs", {**JOB, "name": "other"}), ("jobs/open", {})]:
        assert lab.http("POST", path, body, idempotency_key="k")[1]["code"] == "key_reused"
    assert lab.http("POST", "jobs", JOB, idempotency_key="k" * 257)[1]["code"] == "malformed"


def test_a_wrong_request_gets_a_code_a_message_and_a_hint_and_changes_nothing(lab):
    cluster = lab.up()
    with cluster.open_job() as job:
        grant = job.request(1).next_grant()
        batch = cluster.submit(["true"], hold=True)
        before, task = job.holdings(), {"grant": grant.id, "command": ["true"]}
        for method, path, body, status, code, word in [
            ("POST", "jobs", b"{", 400, "malformed", "EOF"),
            ("POST", "jobs", b"[]", 400, "malformed", "object"),
            ("POST", "jobs/open", b'{"name": ' + b"[" * 100_000, 422, "invalid", "name"),
            ("GET", "jobs/x", None, 400, "malformed", "x"),
            ("GET", "nothing", None, 404, "not_found", "nothing"),
            ("DELETE", "jobs/1", None, 405, "wrong_method", "DELETE"),
            ("POST", "jobs/open", {"colour": 1}, 422, "invalid", "colour"),
            ("POST", "jobs/open", {"adopt": True}, 422, "invalid", "name"),
            ("POST", "jobs/open", {"lease": 0.1}, 422, "invalid", "lease"),
            ("POST", "jobs/open", {"folder": "here"}, 422, "invalid", "absolute"),
            ("POST", "jobs/open", {"environment": ["A"]}, 422, "invalid", "no value"),
            ("PUT", "jobs/1/requests/w", {}, 422, "invalid", "count"),
            ("PUT", "jobs/1/requests/w", {"count": -1}, 422, "invalid", "count"),
            ("PUT", "jobs/1/requests/w", {"count": 10**7}, 413, "too_large", "grants"),
            (
                "PUT",
                "jobs/1/requests/w",
                {"count": 1, "resources": {"cpus": 1}},
                422,
                "invalid",
                "cpus",
            ),
            (
                "PUT",
                "jobs/1/requests/w",
                {"count": 1, "resources": {"gpu": 1}},
                409,
                "cannot_fit",
                "GPU",
            ),
            ("PUT", "jobs/1/requests/w", {"count": 1, "nodes": ["far"]}, 404, "not_found", "far"),
            (
                "PUT",
                "jobs/1/requests/w",
                {"count": 1, "labels": {"a": "b"}},
                409,
                "cannot_fit",
                "a=b",
            ),
            ("PUT", "jobs/99/requests/w", {"count": 1}, 404, "not_found", "99"),
            ("PUT", f"jobs/{batch}/requests/w", {"count": 1}, 409, "conflict", "command"),
            (
                "POST",
                "jobs/1/launch",
                {"tasks": [task, {**task, "command": []}]},
                422,
                "invalid",
                "command",
            ),
            (
                "POST",
                "jobs/1/launch",
                {"tasks": [{**task, "command": ["a\0"]}]},
                422,
                "invalid",
                "NUL",
            ),
            ("POST", "jobs/1/launch", {"tasks": [task] * 257}, 413, "too_large", "256"),
            ("POST", "jobs/1/return", {"grants": [grant.id] * 10_001}, 413, "too_large", "10001"),
            ("POST", "jobs/1/stop", {"tasks": [0]}, 404, "not_found", "task 0"),
            ("GET", "jobs/1/events?cursor=99", None, 409, "conflict", "cursor"),
            ("GET", "jobs/1/events?wait=NaN", None, 422, "invalid", "NaN"),
        ]:
            got, error = lab.http(method, path, body)
            assert (
                (got, error["code"]) == (status, code)
                and word in error["message"]
                and error["hint"]
            ), error
        assert job.holdings() == before and len(cluster.jobs()) == 2


@pytest.mark.parametrize("path", ["jobs", "jobs/1/launch"])
def test_a_body_past_the_limit_is_refused_before_it_is_sent(lab, path):
    lab.up().open_job().detach()
    assert lab.http("POST", path, b"", content_length=str(300 << 20))[1]["code"] == "too_large"


def test_open_streams_on_a_job_are_limited_and_freed_when_they_close(lab):
    with lab.up().open_job():
        streams = [lab.connect() for _ in range(17)]
        for stream in streams:
            stream.request("GET", "/v1/jobs/1/events?wait=60")
        (answered,) = select.select([stream.sock for stream in streams], [], [], 30)[0]
        assert (
            answered.recv(100).startswith(b"HTTP/1.1 429")
            and lab.http("GET", "jobs/1/events")[0] == 200
        )
        next(stream for stream in streams if stream.sock is not answered).close()
        eventually(lambda: lab.http("GET", "jobs/1/events?wait=0.001")[0] == 200)


def test_the_document_is_the_same_from_the_command_and_the_cluster(lab):
    printed = json.loads(lab.weir("openapi"))
    lab.up()
    assert (
        printed == lab.http("GET", "openapi.json")[1] and "/v1/jobs/{id}/launch" in printed["paths"]
    )
