"""The ledger and the NRI face, connected to the runtime's stand-in."""

import msgspec

from device_plugin.model.holds import CpuRequest
from device_plugin.model.marks import mark
from device_plugin.nri.face import NriFace
from device_plugin.simulate.runtime import Runtime, cpus_of
from tests.rig import Rig, claim_of, eventually

CLAIMS = {"enabled": True, "reserved": "0"}
PODS = CLAIMS | {"source": "guaranteed-pods"}


def marks(*claims, request="r"):
    return {variable.name: variable.item for variable in (mark(claim.uid, request) for claim in claims)}


class NriRig(Rig):
    """The reference host has CPUs 0-7 and 16-23 on NUMA node 0. `cores` makes a bare host of two nodes."""

    def __init__(self, cpu=None, *, cores=None, state_change=True, **config):
        super().__init__(None if cores else "reference", {"cpu": cpu or {}, **config})
        if cores:
            self.sysfs.cpus(2, cores)
        self.runtime = Runtime(self.paths, state_change=state_change)
        self.events = []

    def __exit__(self, *_):
        self.runtime.stop()
        super().__exit__()

    def start(self):
        self.runtime.start()
        self.restart()

    def restart(self):
        self.stop_agent()
        self.runtime.stop()
        self.start_node()
        self.runtime.start()
        self.attach_face()
        eventually(lambda: self.runtime.connections)

    def attach_face(self):
        self.attach(NriFace(self.node, lambda pod, *event: self.events.append((pod.uid, *event))))

    @property
    def cpus(self):
        return self.node.snapshot().cpus

    def node_cpus(self, number):
        return self.node.snapshot().inventory.numa_nodes[number].cpus

    def allowed(self, container):
        return cpus_of(container) or self.cpus.online

    def run(self, pod, name="main", **details):
        return self.runtime.start_container(self.runtime.create_container(pod, name, **details))

    def run_plain(self, uid, **details):
        return self.run(self.runtime.run_pod(uid), **details)

    def run_guaranteed(self, uid, cpus, **details):
        return self.run(self.runtime.run_pod(uid, cpus=cpus, guaranteed=True), cpus=cpus, **details)

    def pod_of(self, container):
        return self.runtime.pods[container.pod_sandbox_id]

    def prepare(self, name, pod_uid, *keys, cpus=0, among=None):
        claim = msgspec.structs.replace(claim_of(name, *keys), pods=(pod_uid,))
        request = CpuRequest(request="r", count=cpus, among=frozenset(among or self.cpus.online))
        return self.node.prepare(claim, [request] if cpus else [])
