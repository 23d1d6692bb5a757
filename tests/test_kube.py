"""`weir kube` under the shipped RBAC, on a real API server and scheduler.

The tests play the kubelets.
"""

import contextlib
import http.cookiejar
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request

import pytest

import weir_cluster as weir
from harness.control_plane import PROGRAMS, Refused, control_plane, free_port, pod
from harness.fixtures import REPOSITORY, WEIR, skip_without
from harness.hosts import eventually

pytestmark = pytest.mark.xdist_group("kube")
NUMBERS = itertools.count()
PREEMPTIBLE = {"weir/preemptible": "true"}
READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
# No scheduler has this name, so such a pod is placed only when a test binds it.
BY_HAND = {"schedulerName": "by-hand"}
CONFIG = """
policy.reclaim_after = '0.5s'
groups.team.members = ['x', 'y']
groups.capped.members = ['capped-daemons', 'capped-stuck', 'capped-gpus']
groups.capped.max = {cpu = 3, gpu = 2}
"""


@pytest.fixture(scope="module")
def plane():
    skip_without(
        "etcd, and bench/kube-install",
        shutil.which("etcd") and (PROGRAMS / "kube-apiserver").exists(),
    )
    with control_plane() as plane:
        plane.install_weir()
        (plane.folder / "weir.toml").write_text(CONFIG)
        yield plane


class Scene:
    """Namespaces and nodes of a test's own."""

    def __init__(self, plane):
        self.plane, self.names, self.metrics_port = plane, [], free_port()
        self.start()
        self.cluster = weir.Cluster(self.home)
        # A replica has no socket until it has won the Lease, and sees no node until it has listed
        # everything. Pods of one second that are in its first list may go in any order, so none is
        # made before then.
        plane.add_node("first", 1)
        eventually(lambda: self.cpus() == 1, 60)
        plane.call("DELETE", "nodes/first")
        eventually(lambda: self.cpus() == 0)

    def cpus(self):
        with contextlib.suppress(weir.WeirError):
            return self.cluster.status()["capacity"].get("cpu", 0)

    def start(self):
        self.home = self.plane.start_weir(
            WEIR, "weir", "--config=weir.toml", f"--metrics=127.0.0.1:{self.metrics_port}"
        )

    def weir(self, *arguments):
        environment = {
            **os.environ,
            "WEIR_HOME": str(self.home),
            "KUBECONFIG": str(self.plane.folder / "admin.json"),
        }
        done = subprocess.run(
            [WEIR, *map(str, arguments)], env=environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    def namespace(self, is_enabled=True, name=None):
        self.names.append(name or f"ns{next(NUMBERS)}")
        self.plane.add_namespace(self.names[-1], is_enabled)
        return self.names[-1]

    def create(self, namespace, count=1, prefix="p", **options):
        for number in range(count):
            self.plane.call(
                "POST", f"namespaces/{namespace}/pods", pod(f"{prefix}{number}", **options)
            )

    def create_owned(self, namespace, own, kind, api_version):
        """The owner's kind is not installed, so nothing collects the pod as garbage."""
        owner = {
            "apiVersion": api_version,
            "kind": kind,
            "name": "owner",
            "uid": "1",
            "controller": True,
        }
        own["metadata"]["ownerReferences"] = [owner]
        self.plane.call("POST", f"namespaces/{namespace}/pods", own)

    def bind(self, namespace, name, node):
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        self.plane.call("POST", f"namespaces/{namespace}/pods/{name}/binding", binding)

    def pods(self, namespace):
        return self.plane.call("GET", f"namespaces/{namespace}/pods")["items"]

    def names_of(self, namespace, holds):
        return [it["metadata"]["name"] for it in self.pods(namespace) if holds(it)]

    def running(self, namespace):
        return self.names_of(
            namespace, lambda it: it["spec"].get("nodeName") and it["status"]["phase"] == "Pending"
        )

    def gated(self, namespace):
        return self.names_of(namespace, lambda it: it["spec"].get("schedulingGates"))

    def terminating(self, namespace):
        return self.names_of(namespace, lambda it: "deletionTimestamp" in it["metadata"])

    def succeed(self, namespace, *names):
        for name in names:
            self.plane.call(
                "PATCH",
                f"namespaces/{namespace}/pods/{name}/status",
                {"status": {"phase": "Succeeded"}},
            )

    def counts(self, *expected, seconds=40):
        """Waits until so many run in each namespace, in the order that they were made."""
        with contextlib.suppress(TimeoutError):
            eventually(
                lambda: tuple(len(self.running(name)) for name in self.names) == expected, seconds
            )
        assert tuple(len(self.running(name)) for name in self.names) == expected, self.weir("jobs")

    def told(self, namespace, name, text):
        events = self.plane.call(
            "GET", f"namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}"
        )
        return any(
            text in event["message"]
            for event in events["items"]
            if event["reason"] == "WaitingForShare"
        )

    def level(self, group, what, resource="cpu"):
        with contextlib.suppress(weir.WeirError):
            return next(
                (it[what].get(resource) for it in self.cluster.groups() if it["name"] == group),
                None,
            )


@pytest.fixture
def scene(plane):
    yield (scene := Scene(plane))
    plane.kill(*(name for name in plane.processes if name.startswith("weir")))
    for name in scene.names:
        plane.call("DELETE", f"/apis/batch/v1/namespaces/{name}/jobs?propagationPolicy=Background")
        plane.call(
            "DELETE", f"/apis/apps/v1/namespaces/{name}/daemonsets?propagationPolicy=Background"
        )
        plane.call("DELETE", f"namespaces/{name}/pods?gracePeriodSeconds=0")
    plane.call("DELETE", "nodes")
    log = (plane.folder / "weir.log").read_text()
    assert "panicked" not in log and "forbidden" not in log, log


def test_namespaces_share_what_other_pods_leave_and_each_wait_has_a_reason(scene):
    plane = scene.plane
    (
        plane.add_node("a", 4),
        plane.add_node("b", 3),
        plane.add_node("cordoned", 9, unschedulable=True),
    )
    outside, flood, x, y = (
        scene.namespace(False),
        scene.namespace(),
        scene.namespace(name="x"),
        scene.namespace(name="y"),
    )
    scene.create(outside)
    scene.counts(1, 0, 0, 0)
    eventually(lambda: scene.cluster.status()["capacity"].get("cpu") == 6)
    scene.create(flood, 20)
    scene.counts(1, 6, 0, 0)
    assert len(scene.gated(flood)) == 14
    scene.create(x, 5), scene.create(y, 5, labels={"weir/group": "other"})
    eventually(
        lambda: scene.level("team", "quota") == 3 and len(scene.cluster.jobs(state="waiting")) == 24
    )
    scene.succeed(flood, *scene.running(flood))
    eventually(lambda: [scene.level(name, "held") for name in (flood, "team")] == [3, 3])
    eventually(lambda: sorted(len(scene.running(name)) for name in (x, y)) == [1, 2])

    eventually(lambda: scene.told(flood, "p19", "waiting for free cpu (`weir why "))
    [job] = json.loads(scene.weir("jobs", "--json", "--search", "p19"))
    assert "has a quota of 3" in scene.weir("why", job["id"]) and "kubectl" in scene.weir(
        "cancel", job["id"]
    )
    assert {row["name"]: row["tasks"] for row in scene.cluster.usage()} == {flood: 9, "team": 3}
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar()),
    )
    assert (
        b'weir_group_held{group="team",resource="cpu"} 3'
        in opener.open(f"http://127.0.0.1:{scene.metrics_port}/metrics").read()
    )
    first = opener.open(json.loads(scene.weir("ui", "--json"))["url"])
    assert (
        b"Level: 3 each" in first.read() and b"cordoned" in opener.open(f"{first.url}nodes").read()
    )

    with pytest.raises(Refused, match="only Weir lifts"):
        plane.call("PATCH", f"namespaces/{flood}/pods/p19", {"spec": {"schedulingGates": None}})
    with pytest.raises(Refused, match="would pass Weir's queue"):
        scene.create(flood, prefix="named", nodeName="a")
    running = f"namespaces/{flood}/pods/{scene.running(flood)[0]}"
    with pytest.raises(Refused, match="cannot change once"):
        plane.call("PATCH", running, {"metadata": {"labels": PREEMPTIBLE}})
    plane.call("PATCH", running, {"metadata": {"labels": {"any": "other"}}})

    def resize(cpu):
        spec = plane.call("GET", running)["spec"]
        spec["containers"][0]["resources"]["requests"]["cpu"] = cpu
        plane.call("PATCH", f"{running}/resize", {"spec": {"containers": spec["containers"]}})

    with pytest.raises(Refused, match="a pod that grows"):
        resize("2")
    resize("500m")
    eventually(lambda: scene.level(flood, "held") == 2.5)
    plane.call("PATCH", f"namespaces/{flood}", {"metadata": {"labels": {"weir/enabled": None}}})
    eventually(lambda: not scene.gated(flood))


def test_selectors_and_taints_bound_demand_and_a_node_may_go(scene):
    plane, taint = scene.plane, {"key": "special", "effect": "NoSchedule"}
    plane.add_node("plain", 4), plane.add_node("rare", 2, {"kind": "rare"}, taints=[taint])
    picky, other = scene.namespace(), scene.namespace()
    scene.create(
        picky,
        6,
        nodeSelector={"kind": "rare"},
        tolerations=[{"key": "special", "operator": "Exists"}],
    )
    scene.create(other, 6)
    scene.create(other, prefix="intolerant", nodeSelector={"kind": "rare"})
    scene.counts(2, 4)
    assert [scene.level(name, "demand") for name in (picky, other)] == [2, 4]
    eventually(
        lambda: scene.told(other, "intolerant0", "no node matches its selectors and tolerations")
    )
    plane.call("DELETE", "nodes/plain")
    eventually(
        lambda: scene.level(other, "held") == 0 and scene.cluster.status()["capacity"]["cpu"] == 2
    )
    plane.add_node("new", 2)
    scene.counts(2, 6)
    plane.call(
        "PATCH",
        "nodes/new/status",
        {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}},
    )
    eventually(
        lambda: (
            {node["name"]: node["state"] for node in scene.cluster.nodes()}
            == {"rare": "up", "new": "down"}
        )
    )


def test_a_pod_that_cannot_be_placed_gives_its_room_up_and_holds_back_only_its_like(scene):
    scene.plane.add_node("n", 2)
    name, volumes = (
        scene.namespace(),
        [{"name": "v", "persistentVolumeClaim": {"claimName": "missing"}}],
    )
    scene.create(name, 5, "stuck", volumes=volumes)
    eventually(lambda: len(scene.gated(name)) == 3)
    scene.create(name, 2)
    scene.counts(2)
    assert scene.running(name) == ["p0", "p1"] and len(scene.gated(name)) == 3
    eventually(lambda: scene.told(name, "stuck0", "holds no quota"))

    scene.plane.add_node("large", 30)
    for number in range(20):
        scene.create(
            name,
            prefix=f"unlike{number}-",
            volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": f"c{number}"}}],
        )
    eventually(lambda: scene.told(name, "unlike19-0", "holds no quota"))
    scene.create(name, prefix="barred")
    eventually(lambda: scene.told(name, "barred0", "too many pods"))
    scene.plane.call(
        "DELETE", f"namespaces/{name}/pods?fieldSelector=spec.nodeName=,metadata.name!=barred0"
    )
    scene.counts(3)


def test_a_gang_goes_together_and_small_pods_do_not_starve_it(scene):
    plane = scene.plane
    plane.add_node("a", 2), plane.add_node("b", 2)
    small, team = scene.namespace(), scene.namespace()
    scene.create(small, 12)
    scene.counts(4, 0)
    spec = {"parallelism": 2, "completions": 2, "template": {"spec": pod("")["spec"]}}
    plane.call(
        "POST",
        f"/apis/batch/v1/namespaces/{team}/jobs",
        {"metadata": {"name": "mpi", "labels": {"weir/gang": "true"}}, "spec": spec},
    )
    eventually(lambda: scene.level(team, "demand") == 2)
    scene.succeed(small, scene.running(small)[0])
    eventually(lambda: "room is being held" in scene.weir("jobs", "--user", team))
    assert len(scene.gated(team)) == 2
    scene.succeed(small, scene.running(small)[0])
    scene.counts(2, 2)
    scene.succeed(team, *scene.running(team))
    [job] = scene.cluster.jobs(user=team)
    assert scene.cluster.wait(job.id, timeout=30).tasks["succeeded"] == 2
    scene.counts(4, 0)


def test_a_pod_that_claims_to_be_of_a_gang_is_charged_what_it_asks(scene):
    scene.plane.add_node("n", 8)
    name, spec = (
        scene.namespace(name="team"),
        {"parallelism": 2, "managedBy": "test.invalid/none", "template": {"spec": pod("")["spec"]}},
    )
    job = {"metadata": {"name": "j", "labels": {"weir/gang": "true"}}, "spec": spec}
    uid = scene.plane.call("POST", f"/apis/batch/v1/namespaces/{name}/jobs", job)["metadata"]["uid"]
    for own in (pod("small", "1"), pod("large", "5")):
        own["metadata"]["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": uid, "controller": True}
        ]
        scene.plane.call("POST", f"namespaces/{name}/pods", own)
    scene.counts(2)
    # Nor does its namespace get into a group just by having its name.
    assert (scene.level("team (namespace)", "held"), scene.level("team", "held")) == (6, 0)


def test_reclaim_evicts_only_what_is_preemptible_and_keeps_to_disruption_budgets(scene):
    plane = scene.plane
    plane.add_node("n", 6)
    greedy, late = scene.namespace(), scene.namespace()
    scene.create(greedy, 2, "free", labels=PREEMPTIBLE, terminationGracePeriodSeconds=9999)
    scene.create(greedy, 2, "budgeted", labels={**PREEMPTIBLE, "app": "db"})
    scene.create(greedy, 2, "firm")
    scene.counts(6, 0)
    for name in scene.running(greedy):
        plane.call("PATCH", f"namespaces/{greedy}/pods/{name}/status", READY)
    budgets = f"/apis/policy/v1/namespaces/{greedy}/poddisruptionbudgets"
    plane.call(
        "POST",
        budgets,
        {
            "metadata": {"name": "db"},
            "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": "db"}}},
        },
    )
    eventually(lambda: plane.call("GET", f"{budgets}/db")["status"].get("currentHealthy") == 2)
    scene.create(late, 5)
    eventually(lambda: scene.terminating(greedy) == ["free0", "free1"])
    assert (
        plane.call("GET", f"namespaces/{greedy}/pods/free0")["metadata"][
            "deletionGracePeriodSeconds"
        ]
        == 30
    )
    # Their room is not free until they have gone.
    time.sleep(1)
    assert len(scene.gated(late)) == 5
    for name in scene.terminating(greedy):
        plane.remove_pod(greedy, name)
    scene.counts(0, 2)
    assert (
        scene.terminating(greedy) == []
        and "a pod is spared" in (plane.folder / "weir.log").read_text()
    )
    plane.call("DELETE", f"{budgets}/db")
    assert eventually(lambda: scene.terminating(greedy), 60) in (["budgeted0"], ["budgeted1"])


def test_no_pod_is_evicted_where_a_budget_allows_only_some_of_the_victims(scene):
    plane = scene.plane
    plane.add_node("n", 4)
    greedy, late = scene.namespace(), scene.namespace()
    scene.create(greedy, 4, labels=PREEMPTIBLE)
    scene.counts(4, 0)
    for name in scene.running(greedy):
        plane.call("PATCH", f"namespaces/{greedy}/pods/{name}/status", READY)
    budgets = f"/apis/policy/v1/namespaces/{greedy}/poddisruptionbudgets"
    plane.call(
        "POST", budgets, {"metadata": {"name": "all"}, "spec": {"minAvailable": 3, "selector": {}}}
    )
    eventually(lambda: plane.call("GET", f"{budgets}/all")["status"].get("disruptionsAllowed") == 1)
    log = plane.folder / "weir.log"
    spared_before = log.read_text().count("a pod is spared")
    scene.create(late, cpu="2")
    eventually(lambda: log.read_text().count("a pod is spared") > spared_before + 1)
    # A new controller does not wait to try the spared pods again.
    plane.kill("weir")
    assert scene.terminating(greedy) == []
    plane.call("PATCH", f"{budgets}/all", {"spec": {"minAvailable": 2}})
    eventually(lambda: plane.call("GET", f"{budgets}/all")["status"].get("disruptionsAllowed") == 2)
    scene.start()
    eventually(lambda: len(scene.terminating(greedy)) == 2, 60)


def test_the_gang_of_another_scheduler_goes_through_whole_or_not_at_all(scene):
    plane = scene.plane
    group, version = "scheduling.x-k8s.io", "v1alpha1"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    plane.add_node("n", 4)
    other, team = scene.namespace(), scene.namespace()
    scene.create(other, 2)
    scene.counts(2, 0)
    pod_group = {"apiVersion": f"{group}/{version}", "kind": "PodGroup", "spec": {"minMember": 4}}
    pod_group["metadata"] = {"name": "train"}
    path = f"/apis/{group}/{version}/namespaces/{team}/podgroups"
    eventually(lambda: plane.works(lambda: plane.call("POST", path, pod_group)))
    member = {"labels": {f"{group}/pod-group": "train"}, **BY_HAND}

    scene.create(team, 3, **member)
    eventually(lambda: scene.told(team, "p2", "the gang train goes when it has its 4 pods"))
    scene.create(team, 2, "q", **member)
    eventually(lambda: scene.level(team, "demand") == 4)
    assert len(scene.gated(team)) == 5
    scene.succeed(other, "p0", "p1")
    eventually(lambda: scene.gated(team) == ["q1"])
    # The pod beyond the gang's minimum goes by itself.
    plane.add_node("more", 1)
    eventually(lambda: scene.gated(team) == [])


@pytest.mark.parametrize("owner", ["PyTorchJob", "Volcano"])
def test_a_gang_that_no_job_owns_goes_together_though_its_pods_differ(scene, owner):
    scene.plane.add_node("n", 5)
    other, team = scene.namespace(), scene.namespace()
    scene.create(other)
    scene.counts(1, 0)
    for own in (pod("master", "1"), pod("worker0", "2"), pod("worker1", "2")):
        if owner == "PyTorchJob":
            own["metadata"]["labels"] = {"weir/gang": "true"}
        else:
            # Its PodGroup cannot be read, so its size is not known.
            own["metadata"]["annotations"] = {"scheduling.k8s.io/group-name": "train"}
        scene.create_owned(team, own, owner, "test.invalid/v1")
    # There is room for the workers, but not for the master as well.
    eventually(lambda: scene.level(team, "demand") == 5)
    assert len(scene.gated(team)) == 3
    scene.succeed(other, "p0")
    scene.counts(0, 3)


def test_two_gangs_of_unlike_pods_do_not_each_keep_the_room_that_the_other_needs(scene):
    scene.plane.add_node("first", 2)
    name = scene.namespace()
    for gang in ("a", "b"):
        labels = {"weir/gang": gang, "weir/gang-size": "2"}
        scene.create(name, 1, f"{gang}-master", cpu="1", labels=labels)
        scene.create(name, 1, f"{gang}-worker", cpu="2", labels=labels)
    eventually(lambda: scene.told(name, "b-worker0", "gang b needs more cpu than the nodes have"))
    scene.plane.add_node("second", 2)
    scene.counts(2)
    assert len({running[0] for running in scene.running(name)}) == 1 and len(scene.gated(name)) == 2


def test_a_daemon_set_waits_for_no_room_but_keeps_to_a_max(scene):
    plane = scene.plane
    plane.add_node("full", 1)
    name = scene.namespace(name="capped-daemons")
    scene.create(name)
    scene.counts(1)
    plane.add_node("cordoned", 4, unschedulable=True)
    template = pod("", labels={"app": "d"}, restartPolicy="Always")
    spec = {"selector": {"matchLabels": {"app": "d"}}, "template": template}
    plane.call(
        "POST",
        f"/apis/apps/v1/namespaces/{name}/daemonsets",
        {"metadata": {"name": "d"}, "spec": spec},
    )
    eventually(lambda: len(scene.pods(name)) == 3 and scene.gated(name) == [])
    scene.counts(2)

    plane.add_node("third", 4)
    [third] = eventually(lambda: scene.gated(name))
    eventually(lambda: scene.told(name, third, "is at its max"))
    scene.succeed(name, "p0")
    scene.counts(3)

    plane.kubectl(
        "create", "role", "pods", "--verb=create", "--resource=pods", f"--namespace={name}"
    )
    plane.kubectl(
        "create", "rolebinding", "pods", "--role=pods", "--user=ana", f"--namespace={name}"
    )
    forged = {"apiVersion": "v1", "kind": "Pod", **pod("forged")}
    forged["metadata"]["ownerReferences"] = scene.pods(name)[0]["metadata"]["ownerReferences"]
    create = ("create", "-f-", "--as=ana", f"--namespace={name}", "--validate=false")
    with pytest.raises(Refused, match="claims to belong to a DaemonSet"):
        plane.kubectl(*create, stdin=json.dumps(forged))
    del forged["metadata"]["ownerReferences"]
    plane.kubectl(*create, stdin=json.dumps(forged))


def test_pods_that_are_placed_late_do_not_pass_a_max(scene):
    scene.plane.add_node("n", 4)
    name, other = scene.namespace(name="capped-stuck"), scene.namespace()
    scene.create(name, 2, "stuck", **BY_HAND)
    eventually(lambda: scene.level("capped", "held") == 2 and scene.gated(name) == [])
    unschedulable = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "no",
    }
    for stuck in ("stuck0", "stuck1"):
        scene.plane.call(
            "PATCH",
            f"namespaces/{name}/pods/{stuck}/status",
            {"status": {"conditions": [unschedulable]}},
        )
    eventually(lambda: scene.level("capped", "held") == 0)
    scene.create(name, 3)
    # Their room is free for others.
    scene.create(other, 3)
    eventually(lambda: scene.told(name, "p2", ""))
    scene.counts(1, 3)
    assert scene.told(
        name, "p2", "counting pods that Kubernetes has yet to place, such as capped-stuck/stuck"
    )

    scene.succeed(other, *scene.running(other))
    scene.bind(name, "stuck0", "n")
    scene.plane.remove_pod(name, "stuck1")
    scene.counts(3, 0)
    assert scene.gated(name) == ["p2"]


def test_a_resource_that_no_node_lists_is_left_to_kubernetes(scene):
    plane = scene.plane
    plane.add_node("n", 8)
    name = scene.namespace()

    def create(prefix, limits):
        containers = [
            {"name": "main", "image": "none", "resources": {"limits": {"cpu": "1", **limits}}}
        ]
        scene.create(name, 1, prefix, containers=containers, **BY_HAND)

    create("shared", {"nvidia.com/gpumem": "3000"})
    create("whole", {"nvidia.com/gpu": "1"})
    eventually(lambda: scene.gated(name) == [])
    scene.bind(name, "whole0", "n")
    # Once a node lists it, it is counted, also for the pod that has gone through.
    gpus = {"nvidia.com/gpu": "1"}
    plane.call("PATCH", "nodes/n/status", {"status": {"capacity": gpus, "allocatable": gpus}})
    eventually(lambda: scene.level(name, "held", "gpu") == 1)
    create("second", gpus)
    eventually(lambda: scene.told(name, "second0", "waiting for free gpu"))


def test_gpus_that_dra_serves_are_shared_like_any_others(scene):
    plane, api, driver = scene.plane, "/apis/resource.k8s.io/v1", "gpu.nvidia.com"
    plane.add_node("dra", 8)
    name = scene.namespace(name="capped-gpus")
    kinds = ["gpu", "gpu", "gpu", "gpu", "mig"]
    devices = [
        {"name": f"d{i}", "attributes": {"type": {"string": kind}}} for i, kind in enumerate(kinds)
    ]
    pool = {"name": "dra", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": "dra", "pool": pool, "devices": devices}
    plane.call("POST", f"{api}/resourceslices", {"metadata": {"name": "dra"}, "spec": spec})
    plane.call("POST", f"{api}/deviceclasses", {"metadata": {"name": driver}, "spec": {}})
    claim = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": driver}}]}}
    template = {"metadata": {"name": "one-gpu"}, "spec": {"spec": claim}}
    plane.call("POST", f"{api}/namespaces/{name}/resourceclaimtemplates", template)
    eventually(lambda: scene.cluster.status()["capacity"].get("gpu") == 4)

    scene.create(name, 3, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}])
    scene.counts(2)
    eventually(lambda: scene.told(name, "p2", "of its max of 2"))
    assert scene.level("capped", "held", "gpu") == 2


def test_the_replicas_are_admitted_and_reachable_on_a_private_gke_cluster(plane):
    deployment = plane.call("GET", "/apis/apps/v1/namespaces/weir-system/deployments/weir")
    replica = {"metadata": {"name": "replica"}, "spec": deployment["spec"]["template"]["spec"]}
    eventually(
        lambda: plane.works(
            lambda: plane.call("POST", "namespaces/weir-system/pods?dryRun=All", replica)
        )
    )
    [container] = replica["spec"]["containers"]
    assert [port["containerPort"] for port in container["ports"]] == [10250]
    assert container["args"][-2:] == ["--webhook", "0.0.0.0:10250"]


def test_a_killed_controller_and_a_restarted_api_server_lose_nothing(scene):
    plane = scene.plane
    plane.add_node("n", 4)
    first, second, outside = scene.namespace(), scene.namespace(), scene.namespace(False)
    scene.create(first, 12)
    scene.counts(4, 0, 0)
    # More than a page of a list.
    scene.create(second, 520)
    plane.kill("weir")
    scene.create(outside, cpu="0")
    with pytest.raises(Refused, match="failed calling webhook"):
        scene.create(first, prefix="refused")
    scene.succeed(first, *scene.running(first)[:3])
    scene.start()
    scene.counts(2, 2, 1)

    # It sleeps through changes that the new API server cannot replay, so its watches have expired.
    os.kill(plane.processes["weir"].pid, signal.SIGSTOP)
    plane.kill("api")
    plane.start_api_server()
    for name in scene.running(first):
        plane.remove_pod(first, name)
    plane.kill("api")
    plane.start_api_server()
    os.kill(plane.processes["weir"].pid, signal.SIGCONT)
    scene.counts(2, 2, 1, seconds=120)
    assert len(scene.gated(second)) == 518 and len(scene.gated(first)) == 5


def test_one_replica_leads_and_another_takes_over(scene):
    plane = scene.plane
    plane.add_node("n", 1)
    scene.create(name := scene.namespace(), 3)
    scene.counts(1)
    home = plane.start_weir(WEIR, "weir-2")
    time.sleep(1)
    assert not (home / "weir.sock").exists()
    os.kill(plane.processes["weir"].pid, signal.SIGSTOP)
    os.waitpid(plane.processes["weir"].pid, os.WUNTRACED)
    # Pods that were created in the same second may go in any order.
    scene.succeed(name, *scene.running(name))
    eventually(lambda: (home / "weir.sock").exists(), 60)
    scene.counts(1)
    os.kill(plane.processes["weir"].pid, signal.SIGCONT)
    eventually(lambda: "no cluster is running" in scene.weir("groups"))
    plane.processes["weir-2"].terminate()
    scene.succeed(name, *scene.running(name))
    scene.counts(1, seconds=12)
    assert scene.gated(name) == []


def test_removing_it_leaves_no_pod_gated(scene):
    scene.create(name := scene.namespace(), 3)
    assert "still installed" in scene.weir("kube", "--lift-gates") and len(scene.gated(name)) == 3
    scene.plane.kill("weir")
    scene.plane.kubectl("delete", "--wait=false", "-f", str(REPOSITORY / "deploy/kubernetes.yaml"))
    assert "lifted 3 gates" in scene.weir("kube", "--lift-gates") and scene.gated(name) == []
