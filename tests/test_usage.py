import contextlib
import csv
import io
import json
import math
import os
import re
import subprocess
import termios
import time
from pathlib import Path

import pyte
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import weir_cluster as weir
from harness.fixtures import REPOSITORY, UNTIL_GO, WEIR, Fleet, until
from harness.hosts import eventually


def usage(lab, *options):
    return {row["name"]: row for row in json.loads(lab.weir("usage", "--json", *options))}


def test_totals_agree_with_the_tasks_own_times_across_a_restart_and_at_the_edges(lab):
    cluster = lab.up(4, "", "--mem", "8G", "--gpus", 2)
    sizes = {"a/x": (1.5, 1 << 30, 1), "a/y": (0.5, 0, 0), "b": (1, 1 << 28, 0)}
    jobs = {
        group: cluster.submit(
            ["sleep", length],
            group=group,
            name=group,
            array=array,
            cpus=cpus,
            mem=mem or None,
            gpus=gpus,
        )
        for (group, (cpus, mem, gpus)), length, array in zip(
            sizes.items(), ["3.3", "0.7", "1.3"], ["1", "1-9", "1-4"], strict=True
        )
    }
    time.sleep(1.5)
    lab.restart()
    cluster.wait(jobs.values())
    tasks = {
        group: json.loads(lab.weir("job", job, "--tasks", "--json")) for group, job in jobs.items()
    }
    first = math.floor(min(task["started_at"] for own in tasks.values() for task in own))
    for since, until_ in [
        (first, first + 60),
        (first + 1, first + 3),
        (first + 2, first + 60),
        (first - 9, first + 2),
    ] * 2:
        period = ("--since", since, "--until", until_)
        groups, by_job, total = usage(lab, *period), usage(lab, "--by", "job", *period), 0
        for group, own in tasks.items():
            ran = sum(
                max(0, min(task["ended_at"], until_) - max(task["started_at"], since))
                for task in own
            )
            expected = dict(
                zip(["cpu", "mem", "gpu"], [ran * amount for amount in sizes[group]], strict=True)
            )
            waits = [
                task["started_at"] - cluster.job(jobs[group]).submitted_at
                for task in own
                if since <= task["started_at"] < until_
            ]
            for row in (groups[group], by_job[group]) if ran else ():
                assert row["seconds"] == pytest.approx(expected, rel=1e-4, abs=1e-4)
                assert row["tasks"] == len(waits)
                assert row["max_wait"] == (pytest.approx(max(waits), abs=1e-4) if waits else None)
            total += expected["cpu"]
        assert groups["a"]["seconds"]["cpu"] + groups["b"]["seconds"]["cpu"] == pytest.approx(
            total, abs=1e-4
        )
        [user] = cluster.usage("user", since=since, until=until_)
        assert user["seconds"]["cpu"] == pytest.approx(total, abs=1e-4)
        # By the second round, the ledger has what the first found unposted.
        time.sleep(0.3)
    assert usage(lab, "--until", first - 1) == {}


def test_running_tasks_count_and_what_is_due_is_the_quota(lab):
    cluster = lab.up(4, "groups.late.weight = 3")
    cluster.submit(UNTIL_GO, group="early", array="1-8")
    eventually(lambda: lab.held().get("early") == 4)
    cluster.submit(UNTIL_GO, group="late", array="1-8")
    since = math.ceil(time.time() + 0.3)
    time.sleep(3.4)
    rows = usage(lab, "--since", since, "--until", since + 2)
    assert [rows[name]["seconds"]["cpu"] for name in ("early", "late")] == [8, 0]
    assert [rows[name]["due"]["cpu"] for name in ("early", "late")] == pytest.approx(
        [2, 6], rel=0.25
    )
    lab.weir("cancel", "--all", "--now")
    eventually(lab.is_empty)
    time.sleep(0.2)
    before = usage(lab)
    lab.weir("down")
    lab.weir("up", "--detach")
    assert (
        usage(lab)["late"]["due"] == pytest.approx(before["late"]["due"])
        and before["late"]["due"]["cpu"] > 9
    )


def test_steps_and_job_managers_tasks_count_once(lab, slurm):
    cluster = lab.up(4)
    slurm(
        "sbatch --wait -J steps -c 2 --wrap \"srun timeout 0.6 sh -c 'while :; "
        "do :; done' || true\""
    )
    with cluster.open_job(name="outside") as job:
        job.launch(job.request(1, cpus=3).next_grant(), ["sleep", "0.3"])
        exited = until(job, weir.events.Exited)
    rows = usage(lab, "--by", "job")
    [task] = json.loads(lab.weir("job", 1, "--tasks", "--json"))
    assert set(rows) == {"steps", "outside"} and rows["steps"]["tasks"] == 1
    assert rows["steps"]["seconds"]["cpu"] == pytest.approx(
        2 * (task["ended_at"] - task["started_at"]), abs=1e-4
    )
    assert 0.02 < rows["steps"]["cpu_used"] < 0.6
    assert rows["outside"]["seconds"]["cpu"] == pytest.approx(
        3 * (exited.ended_at - exited.started_at), abs=1e-4
    )


def test_csv_is_safe_in_a_spreadsheet_and_bad_periods_are_explained(lab):
    cluster = lab.up()
    cluster.wait(cluster.submit(["true"], name='=cmd|"/c calc"!A1, é', group="@all"))
    text = lab.weir("usage", "--by", "job", "--csv")
    [row] = csv.DictReader(io.StringIO(text.removeprefix("\ufeff")))
    assert text.startswith("\ufeff") and (row["name"], row["group"]) == (
        '\'=cmd|"/c calc"!A1, é',
        "'@all",
    )
    assert float(row["cpu_hours"]) > 0 and "@all" in lab.weir("usage")
    assert "year first" in lab.weir("usage", "--since", "01/02/2027", check=False)
    assert "after its end" in lab.weir("usage", "--since", "1d", "--until", "2d", check=False)


def test_metrics_parse_and_have_all_that_grafana_asks_for(lab):
    cluster = lab.up(2)
    cluster.wait(cluster.submit(["false"]))
    cluster.submit(UNTIL_GO, group='a "b\\', array="1-5")
    eventually(lambda: lab.held().get('a "b\\') == 2)
    samples = [
        sample
        for family in text_string_to_metric_families(lab.weir("metrics"))
        for sample in family.samples
    ]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["weir_group_quota", 'a "b\\', "cpu"] == values["weir_tasks", "running"] == 2
    assert (values["weir_tasks", "waiting"], values["weir_tasks_ended_total", "failed"]) == (3, 1)
    panels = json.loads((REPOSITORY / "deploy/grafana.json").read_text())["panels"]
    words = {
        word
        for panel in panels
        for target in panel["targets"]
        for word in re.findall(r"weir_\w+", target["expr"])
    }
    assert len(words) > 5 and words <= {sample.name for sample in samples}


def test_health_needs_no_token_and_metrics_do(lab):
    lab.up(1, "", "--listen", "127.0.0.1:0")
    site = f"https://127.0.0.1:{Path('home/weir.port').read_text().strip()}"

    def status(path, *options):
        curl = [
            "curl",
            "-so/dev/null",
            "-w%{http_code}",
            "--noproxy",
            "*",
            "--cacert",
            "home/weir.crt",
        ]
        return int(subprocess.check_output([*curl, *options, site + path]))

    assert [
        status(path) for path in ("/healthz", "/readyz", "/metrics", "/v1/usage", "/ui/x/")
    ] == [
        200,
        200,
        401,
        401,
        401,
    ]
    assert (
        status("/metrics", "--oauth2-bearer", lab.weir("token", "issue", "prometheus").strip())
        == 200
    )


def test_logs_can_be_json(lab, monkeypatch):
    monkeypatch.setenv("WEIR_LOG_FORMAT", "json")
    monkeypatch.setenv("WEIR_LOG", "debug")
    cluster = lab.up()
    cluster.wait(cluster.submit(["true"]))
    events = {event["message"]: event for event in map(json.loads, lab.lines("home/weir.log"))}
    assert (
        events["a node is up"]["node"]
        and events["a job ended"].items() >= {"job": 1, "state": "succeeded"}.items()
    )


def test_completions_and_man_pages_have_the_options(lab):
    Path("weir.bash").write_text(lab.weir("completions", "bash"))
    complete = "source weir.bash; COMP_WORDS=(weir usage --si); COMP_CWORD=2; _weir weir --si usage"
    complete += '; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", complete], text=True) == "--since\n"
    lab.weir("man", "man1")
    assert (
        "preemptible" in Path("man1/weir-submit.1").read_text()
        and Path("man1/weir-token-join.1").exists()
    )


def test_top_shows_the_sharing_and_says_when_it_is_out_of_date(lab):
    cluster = lab.up(2)
    cluster.submit(UNTIL_GO, group="vision", name="\x1b]0;x\x07train", array="1-3")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, 120))
    top = subprocess.Popen([WEIR, "top"], stdin=theirs, stdout=theirs, start_new_session=True)
    lab.children.append(top)
    os.set_blocking(ours, False)
    screen = pyte.Screen(120, 24)
    stream = pyte.ByteStream(screen)

    def shows(pattern):
        with contextlib.suppress(BlockingIOError):
            stream.feed(os.read(ours, 1 << 16))
        return any(re.search(pattern, line) for line in screen.display)

    eventually(
        lambda: (
            shows(r"cpu +vision +2 +2 +2 +█{24}")
            and shows("0/3, 2 running")
            and shows("1 of 1 nodes up")
        )
    )
    assert screen.title == ""
    lab.crash()
    eventually(lambda: shows("Out of date"))
    lab.weir("up", "--detach")
    eventually(lambda: shows("nodes up"))
    os.write(ours, b"\tjjq")
    assert top.wait(10) == 0 and termios.tcgetattr(theirs)[3] & termios.ECHO
    assert "needs a terminal" in lab.weir("top", check=False)


def test_tasks_that_are_lost_from_a_queue_are_not_each_charged_the_grants_time(site):
    fleet = Fleet(site, 1)
    with fleet.cluster.open_job(cwd="/") as job:
        grant = job.request(1).next_grant()
        for _ in range(10):
            job.launch(grant, ["sleep", "99"])
        time.sleep(1)
        fleet.nodes[0].kill("agent")
        eventually(lambda: fleet.states() == {"n1": "down"})
        fleet.manager.weir("node", "remove", "n1")
    [row], ended = fleet.cluster.usage("job"), fleet.cluster.job(job.id)
    assert row["tasks"] == 10 and 1 <= row["seconds"]["cpu"] <= ended.ended_at - ended.submitted_at
