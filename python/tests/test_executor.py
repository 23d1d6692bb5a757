import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, wait
from pathlib import Path

import pytest

import weir_cluster as weir
from harness.fixtures import skip_without
from harness.hosts import eventually, is_alive


def noting(seconds):
    """A call that notes in a file that it ran. It is a closure, so that it travels by value."""

    def call(number):
        with open("ran", "a") as file:
            print(number, file=file)
        time.sleep(seconds)
        return number

    return call


def test_closures_run_in_warm_workers(lab):
    lab.up()
    offset = 5
    with weir.Executor(max_workers=2, group="a") as pool:
        assert list(pool.map(lambda a, b: a * b + offset, range(3000), range(3000))) == [
            n * n + 5 for n in range(3000)
        ]
        pids = {pool.submit(lambda: os.getpid()).result() for _ in range(50)}
        assert (
            pool.submit(lambda *, word: print(word) or os.getcwd(), word="hello").result()
            == os.getcwd()
        )
        large = os.urandom(20 << 20)
        assert [
            future.result() == large[::-1]
            for future in [pool.submit(lambda b: b[::-1], large) for _ in range(3)]
        ] == [True] * 3
    assert 1 <= len(pids) <= 2 and os.getpid() not in pids and not any(map(is_alive, pids))
    job = lab.cluster.job(pool.job_id)
    assert (job.state, job.group, weir.logs(job.id)) == (
        "succeeded",
        "a",
        "hello\n",
    ) and lab.is_empty()
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(int)


def test_a_call_gets_its_arguments_as_they_were_when_it_was_submitted(lab):
    lab.up()
    data = bytearray(1 << 20)
    with weir.Executor() as pool:
        future = pool.submit(sum, data)
        data[0] = 1
    assert future.result() == 0


def test_one_call_at_a_time_needs_one_worker(lab):
    lab.up(8)
    with weir.Executor() as pool:
        assert len({pool.submit(os.getpid).result() for _ in range(200)}) == 1
        assert sum(lab.held().values()) == 1


def test_exceptions_come_back_with_their_tracebacks_and_the_pool_goes_on(lab):
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    class Frozen(Exception):
        def __setattr__(self, *_):
            raise AttributeError

    def raises(kind, *arguments):
        raise kind(*arguments)

    lab.up()
    with weir.Executor(1) as pool:
        with pytest.raises(KeyError, match="gone") as caught:
            pool.submit(raises, KeyError, "gone").result()
        assert "in raises" in str(caught.value.__cause__)
        assert "Odd: 1 and 2" in str(pool.submit(raises, Odd, 1, 2).exception())
        assert isinstance(pool.submit(sys.exit, 3).exception(), SystemExit)
        assert "pickle" in str(pool.submit(threading.Lock).exception())
        assert "pickle" in str(pool.submit(print, threading.Lock()).exception())
        assert isinstance(pool.submit(raises, Frozen).exception(), Frozen)
        assert pool.submit(abs, -1).result() == 1


def test_a_dying_worker_fails_only_the_call_that_it_was_running(lab):
    lab.up()
    call = noting(0)
    with weir.Executor(1) as pool:
        futures = [
            pool.submit(lambda n: os.kill(os.getpid(), 9) if n == 100 else call(n), n)
            for n in range(200)
        ]
        with pytest.raises(weir.WorkerLost, match="SIGKILL"):
            futures.pop(100).result()
        assert [future.result() for future in futures] == sorted(map(int, lab.lines("ran")))


def test_calls_sent_ahead_do_not_wait_behind_a_slow_one(lab):
    lab.up()

    def until_all_have_run():
        while not os.path.exists("ran") or len(Path("ran").read_text().split()) < 100:
            time.sleep(0.01)

    with weir.Executor(2) as pool:
        list(pool.map(abs, range(500)))
        futures = [
            pool.submit(until_all_have_run),
            *(pool.submit(noting(0), n) for n in range(100)),
        ]
        assert not wait(futures, timeout=20).not_done
    assert sorted(map(int, lab.lines("ran"))) == list(range(100))


def test_two_groups_converge_by_gentle_recall_alone_and_lose_no_call(lab):
    cluster = lab.up(4)
    with weir.Executor(group="a", max_workers=4) as a, weir.Executor(group="b", max_workers=4) as b:
        futures = [a.submit(noting(0.1), n) for n in range(200)]
        eventually(lambda: lab.held()["a"] == 4 and len(lab.lines("ran")) > 8)
        futures += [b.submit(noting(0.1), n) for n in range(200, 250)]
        eventually(lambda: lab.held() == {"a": 2, "b": 2})
        while len([line for line in lab.lines("ran") if int(line) >= 200]) < 40:
            assert lab.held() == {"a": 2, "b": 2}
        b.shutdown()
        eventually(lambda: lab.held()["a"] == 4)
    assert (
        [future.result() for future in futures]
        == sorted(map(int, lab.lines("ran")))
        == list(range(250))
    )
    assert all(job.tasks["failed"] == 0 for job in cluster.jobs())


def test_an_idle_worker_goes_before_a_busy_one(lab):
    cluster = lab.up(2)

    def until(name):
        Path(f"{name}.began").touch()
        while not os.path.exists(name):
            time.sleep(0.01)

    with weir.Executor(group="a", idle_timeout=100) as pool:
        first = pool.submit(until, "first")
        eventually(Path("first.began").exists)
        second = pool.submit(until, "second")
        eventually(Path("second.began").exists)
        Path("first").touch()
        first.result()
        assert (
            cluster.wait(cluster.submit(["true"], group="b"), timeout=10).succeeded
            and not second.done()
        )
        Path("second").touch()


def test_an_evicted_call_runs_again(lab):
    cluster = lab.up(2, 'policy.reclaim_after = "0.2s"')
    with weir.Executor(group="a", preemptible=True) as pool:
        futures = [pool.submit(noting(2), n) for n in range(2)]
        eventually(lambda: len(lab.lines("ran")) == 2)
        assert cluster.wait(cluster.submit(["true"], group="b")).succeeded
        assert [future.result() for future in futures] == [0, 1] and len(lab.lines("ran")) == 3


def test_idle_grants_are_returned_and_asked_for_again(lab):
    lab.up()
    with weir.Executor(idle_timeout=0.1) as pool:
        first = pool.submit(os.getpid).result()
        eventually(lab.is_empty)
        assert pool.submit(os.getpid).result() != first
    with weir.Executor(initializer=lambda: os.environ.update(WARM="yes")) as pool:
        assert pool.submit(lambda: os.environ["WARM"]).result() == "yes"


def test_calls_go_on_through_a_crash_of_the_manager(lab):
    lab.up(2)
    with weir.Executor() as pool:
        futures = [pool.submit(noting(0.01), n) for n in range(300)]
        for progress in (1, 100, 200):
            eventually(lambda: len(lab.lines("ran")) >= progress)  # noqa: B023
            lab.restart()
    assert [future.result() for future in futures] == sorted(
        map(int, lab.lines("ran"))
    ) and lab.is_empty()


def test_what_breaks_the_pool_says_why(lab):
    cluster = lab.up()
    with pytest.raises(weir.WeirError, match="no node has any"):
        weir.Executor(gpus=1)
    with (
        weir.Executor(initializer=lambda: 1 / 0) as pool,
        pytest.raises(BrokenExecutor, match="ZeroDivision"),
    ):
        pool.submit(int).result()
    with weir.Executor(1) as pool:
        running, waiting = pool.submit(noting(100), 0), pool.submit(int)
        eventually(lambda: lab.lines("ran"))
        cluster.cancel(pool.job_id)
        assert all(isinstance(future.exception(), BrokenExecutor) for future in (running, waiting))
        assert "cancelled" in str(waiting.exception())
        with pytest.raises(BrokenExecutor):
            pool.submit(int)


def test_a_worker_that_cannot_start_is_not_started_for_ever(lab, monkeypatch):
    lab.up()
    Path("cloudpickle.py").write_text("raise ImportError('not on this node')")
    monkeypatch.syspath_prepend(lab.folder)
    with weir.Executor() as pool, pytest.raises(BrokenExecutor, match="not on this node"):
        pool.submit(int).result()


def test_waiting_calls_can_be_cancelled_with_no_worker_to_be_had(lab):
    cluster = lab.up(1)
    cluster.submit(["sleep", "100"])
    pool = weir.Executor()
    futures = [pool.submit(int) for _ in range(3)]
    pool.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures) and cluster.job(pool.job_id).succeeded


def test_a_dropped_pool_finishes_its_calls_and_its_job(lab):
    cluster = lab.up()
    future = weir.Executor().submit(abs, -2)
    gc.collect()
    assert future.result() == 2 and cluster.wait(1, timeout=20).succeeded


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("block", ["with pool:", "if pool:"])
@pytest.mark.parametrize("then", [".result()", ""])
def test_workers_end_with_their_executor(lab, how, block, then):
    lab.up()
    script = f"""
        import os, time, weir_cluster
        pool = weir_cluster.Executor(lease={1 if how == signal.SIGKILL else 900})
        {block}
            pool.submit(os.system, "echo $PPID > pid; exec sleep 100"){then}
    """
    driver = lab.spawn(lab.script("driver.py", script))
    pid = int(eventually(lambda: lab.lines("pid"))[0])
    driver.send_signal(how)
    driver.wait(20)
    eventually(lambda: not is_alive(pid) and lab.is_empty())
    assert weir.wait(1).state == "failed"


def test_it_needs_no_shared_folder(lab):
    lab.up()
    os.mkdir("private")
    os.chdir("private")
    with weir.Executor() as pool:
        os.chdir("..")
        os.rmdir("private")
        assert pool.submit(lambda: 1 + 1).result() == 2


def test_only_the_owner_can_reach_an_executor_and_its_workers_listen_nowhere(lab):
    skip_without("root", os.geteuid() == 0)
    lab.up()
    with weir.Executor() as pool:
        pid = pool.submit(os.getpid).result()
        listening = subprocess.run(
            ["ss", "--listening", "--processes"], capture_output=True, text=True, check=True
        ).stdout
        assert f"pid={pid}," not in listening and f"pid={os.getpid()}," in listening
        address = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[-3]

        def is_turned_away(uid):
            if not (child := os.fork()):
                os.setuid(uid)
                with socket.socket(socket.AF_UNIX) as stream:
                    stream.connect(f"\0{address}")
                    stream.settimeout(1)
                    try:
                        os._exit(stream.recv(1) == b"")
                    finally:
                        os._exit(0)
            return bool(os.waitpid(child, 0)[1])

        assert is_turned_away(65534) and not is_turned_away(0)
