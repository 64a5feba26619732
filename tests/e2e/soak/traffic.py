"""Pods that come and go through both APIs, and the record of any that was disturbed."""

import collections
import contextlib
import http.client
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.dra.claims import claim, request
from tests.e2e.harness import ApiError, pod_manifest

GAUDI, NIC = "habana.ai/gaudi", "rdma/nic"
AT_ONCE = 6
STEP_SECONDS = 0.25
GIVE_UP_SECONDS = 8  # On a pod that waits for devices.

TEMPLATES = {
    "card": [request("card")],
    "cards": [request("cards", count=2)],
    "nic": [request("nic", "nic")],
    "pair": [request("card"), request("nic", "nic")],
    "cpu": [request("cpu", "cpu", capacity={"requests": {"dra.cpu/cpu": "1"}})],
    "all": [request("cards", count=8), request("nics", "nic", count=8)],
}
WANTS = (
    *({"limits": limits} for limits in ({GAUDI: 1}, {GAUDI: 2}, {NIC: 1}, {GAUDI: 1, NIC: 1})),
    *({"templates": [name]} for name in ("card", "cards", "nic", "pair")),
)
# How a pod ends, with the command that it runs. Those that ignore SIGTERM outlive their deletion.
ENDS = {
    # It leaves word of its end, since a containerd that is killed just then loses the exit code.
    "exits": "sleep 2; touch /done/$HOSTNAME",
    "deleted": None,
    "lingers": "exec sleep 1d",
    "forced": "exec sleep 1d",
}


def templates():
    for name, requests in TEMPLATES.items():
        made = claim(name, *requests)
        yield made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


class Traffic:
    """Runs during a `with` block."""

    def __init__(self, cluster, witness, dice, folder):
        self.refusals = collections.Counter()  # Why pods failed before they ran.
        self.disturbed = {}  # By name: the status of a pod that ran, and stopped unasked.
        self._cluster, self._witness, self._dice = cluster, witness, dice
        self._done = folder
        self._numbers = itertools.count()
        self._due = {}  # By name: when to delete it.
        self._ran = {}  # By name: the ID of its container.
        self._over = threading.Event()

    def __enter__(self):
        self._running = ThreadPoolExecutor(1).submit(self._run)
        return self

    def __exit__(self, *_):
        self._over.set()
        self._running.result()

    def _run(self):
        while not self._over.wait(STEP_SECONDS):
            with contextlib.suppress(OSError, ApiError, http.client.HTTPException):  # The API server is down.
                pods = [each for each in self._cluster.list("pods") if _end_of(each) in ENDS]
                for pod in pods:
                    if "deletionTimestamp" not in pod["metadata"]:
                        self._follow(pod["metadata"]["name"], _end_of(pod), pod["status"])
                if sum("deletionTimestamp" not in pod["metadata"] for pod in pods) < AT_ONCE:
                    self._create()

    def _create(self):
        end, wants = self._dice.choice(list(ENDS)), self._dice.choice(WANTS)
        name = f"{end}-{'limit' if 'limits' in wants else 'claim'}-{next(self._numbers)}"
        pod = pod_manifest(name, command=ENDS[end], terminationGracePeriodSeconds=1, **wants)
        if end == "exits":
            pod["spec"]["volumes"] = [{"name": "done", "hostPath": {"path": str(self._done)}}]
            pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "done", "mountPath": "/done"}]
        self._cluster.apply(pod)

    def _follow(self, name, end, status):
        now = time.monotonic()
        due = self._due.setdefault(name, now + GIVE_UP_SECONDS)
        if name in self._ran and due:
            container = self._witness.look().get(name)
            is_same = container and self._ran[name].endswith(container.id)
            if (status["phase"] == "Failed" or not is_same) and not (self._done / name).exists():
                self.disturbed[name] = status
        elif status["phase"] == "Running" and due:
            self._ran[name] = status["containerStatuses"][0]["containerID"]
            if end != "exits":
                self._due[name] = now + self._dice.uniform(0, 2)
        elif status["phase"] == "Failed" and due:
            self.refusals[_cause(status)] += 1
        elif status["phase"] == "Pending" and self._dice.random() < STEP_SECONDS:
            # A changed pod is synced at once. The kubelet's own next try may be a minute away.
            self._cluster.patch("Pod", name, {"metadata": {"annotations": {"nudged": str(now)}}})
        if status["phase"] in ("Failed", "Succeeded") or now > due:
            self._due[name] = 0  # Whether or not the answer to this request arrives.
            self._cluster.delete("Pod", name, grace=0 if end == "forced" else 1)


def _end_of(pod):
    return pod["metadata"]["name"].partition("-")[0]


def _cause(status):
    known = "picked it twice|is held by|no healthy devices|devices unavailable|code = Unavailable|Canceled"
    if found := re.search(known, status.get("message", "")):
        return found[0]
    return status.get("reason") or status["containerStatuses"][0]["state"]["terminated"]["reason"]
