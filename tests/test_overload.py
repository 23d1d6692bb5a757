"""Oversized, slow and malformed requests are refused while other users' work goes on."""

import json
import subprocess
import sys

from harness.fixtures import Fleet

# It runs as ben, on the manager's own host, and reports how each kind of request was answered.
NUISANCE = r"""
import collections, encodings.idna, json, os, resource, socket, threading

resource.setrlimit(resource.RLIMIT_NOFILE, (16384, 16384))
os.setgid(62000), os.setuid(62001)
answers = collections.defaultdict(collections.Counter)

def local():
    stream = socket.socket(socket.AF_UNIX)
    stream.connect("\0weir/machine")
    return stream

def answer(kind, stream, *parts):
    stream.settimeout(60)
    try:
        for part in parts:
            stream.sendall(part)
    except OSError:
        pass
    try:
        answers[kind][stream.recv(12)[9:].decode(errors="replace").strip("\0")[:3] or "closed"] += 1
    except ConnectionError:
        answers[kind]["closed"] += 1

def post(size):
    return b"POST /v1/jobs HTTP/1.1\r\nhost: weir\r\ncontent-length: %d\r\n\r\n" % size

slow = [("slow head", local(), b"GET /v1/jo") for _ in range(500)]
slow += [("slow body", local(), post(1000) + b"{") for _ in range(500)]
slow += [("no handshake", socket.create_connection(("127.0.0.1", 7477)), b"") for _ in range(600)]
for _, stream, start in slow:
    stream.sendall(start)

megabyte = b" " * (1 << 20)
chunked = b"POST /v1/jobs HTTP/1.1\r\nhost: weir\r\ntransfer-encoding: chunked\r\n\r\n"
items = b'{"command": [' + b'"",' * 30_000_000 + b'""]}'
answer("declared too large", local(), post(1 << 40))
answer("endless", local(), chunked, *[b"100000\r\n" + megabyte + b"\r\n"] * 2000)
answer("many items", local(), post(len(items)), items)
answer("deep", local(), post(100_013), b'{"resources":' + b"[" * 100_000)
answer("long head", local(), b"GET /v1/jobs HTTP/1.1\r\nx: " + megabyte.replace(b" ", b"x"))
answer("not HTTP", local(), bytes(range(256)))
large = [post(200 << 20), *[megabyte] * 200]
threads = [
    threading.Thread(target=answer, args=("large at once", local(), *large)) for _ in range(20)
]
[thread.start() for thread in threads], [thread.join() for thread in threads]
many = [local() for _ in range(4200)]
answer("too many connections", many[-1])
for kind, stream, _ in slow:
    answer(kind, stream)
print(json.dumps(answers))
"""


def test_a_nuisance_is_refused_within_a_memory_cap_while_another_user_works(site):
    fleet = Fleet(site, 1)
    manager = fleet.manager
    manager.run("prlimit", "--pid", manager.pid("manager"), f"--data={1 << 30}")
    nuisance = subprocess.Popen(
        manager.command(sys.executable, "-c", NUISANCE), stdout=subprocess.PIPE, text=True
    )
    runs = 0
    while nuisance.poll() is None:
        for host in (manager, fleet.nodes[0]):
            assert host.weir("run", "sh", "-c", "sleep 0.2; echo fine", user="ana") == "fine\n"
        runs += 1
    answers = {
        kind: set(counts)
        for kind, counts in json.loads(nuisance.stdout.read().splitlines()[-1]).items()
    }
    assert answers.pop("large at once") <= {"400", "429", "closed"} and answers.pop("endless") <= {
        "413",
        "429",
        "closed",
    }
    assert answers == {
        "declared too large": {"413"},
        "many items": {"413"},
        "deep": {"422"},
        "long head": {"431"},
        "not HTTP": {"400"},
        "too many connections": {"429"},
        "slow head": {"closed"},
        "slow body": {"400"},
        "no handshake": {"closed"},
    }
    assert runs > 5 and {job.user for job in fleet.cluster.jobs()} == {"ana"}
