"""The DRA face on a `Rig`, with the calls that the scheduler, the kubelet and the runtime would make."""

import contextlib
import json
from typing import NamedTuple

from device_plugin.cluster.client import connect
from device_plugin.cluster.link import NodeLink
from device_plugin.dra.face import DraFace
from device_plugin.host import sockets
from device_plugin.wire.dra.v1 import api_pb2, api_pb2_grpc
from tests.rig import eventually

NODE = "node0"


class Container(NamedTuple):
    nodes: set
    env: dict
    hooks: list


def result(device, request="cards", pool=NODE, **fields):
    return {"request": request, "driver": "dra.numa", "pool": pool, "device": device, **fields}


def cpus(count, group="cpus-numa-0", request="cpus"):
    return result(
        group, request, f"{NODE}/{group}", consumedCapacity={"dra.cpu/cpu": str(count)}, shareID="s"
    )


def card(bus):
    return f"pci-0000-{bus}-00-0"


class Driver:
    def __init__(self, rig, api):
        self.rig, self.api = rig, api
        self.link = None
        api.put("nodes", {"metadata": {"name": NODE}})
        (rig.paths.kubelet_dir / "pods").mkdir(parents=True, exist_ok=True)

    @property
    def node(self):
        return self.rig.node

    @property
    def registry_socket(self):
        return self.rig.paths.registry_dir / "dra.numa-reg.sock"

    def start(self, config=None, *, wait=True, nri=False, kubelet=False):
        """Also restarts. `kubelet` adds the device-plugin face."""
        self.rig.stop_agent()
        if config is not None:
            self.rig.configure(config)
        self.rig.start_agent() if kubelet else self.rig.start_node()
        self.node.set_nri_connected(nri)
        client = connect(self.api.write_kubeconfig(self.rig.folder / "kubeconfig"))
        self.link = self.rig.attach(NodeLink(client, NODE, self.node))
        self.rig.attach(DraFace(self.node, self.link))
        if wait:
            eventually(lambda: self.slices() and sockets.is_listening(self.registry_socket))
        return self

    def rescan(self, config=None):
        if config is not None:
            self.rig.configure(config)
        assert self.rig.scanner.scan_now()

    def slices(self):
        return [each["spec"] for each in self.api.items("resourceslices")]

    def devices(self, kind=None):
        listed = (device for each in self.slices() for device in each.get("devices", ()))
        return {d["name"]: d for d in listed if kind in (None, d["attributes"]["type"]["string"])}

    def notices(self):
        return "\n".join(self.node.snapshot().notices)

    def allocate(self, name, *results, pods=None, constraints=(), config=(), uid=None):
        """Store a claim as the scheduler would leave it. By default it is reserved for `pod-NAME`."""
        reserved = [{"resource": "pods", "uid": pod, "name": pod} for pod in pods or [f"pod-{name}"]]
        allocation = {"devices": {"results": list(results), "config": list(config)}}
        claim = {
            "metadata": {"name": name, "namespace": "ns", "uid": uid or f"uid-{name}"},
            "spec": {"devices": {"constraints": list(constraints)}},
            "status": {"allocation": allocation, "reservedFor": reserved},
        }
        self.api.put("resourceclaims", claim)

    def bind(self, pod, *claims, phase="Pending"):
        (self.rig.paths.kubelet_dir / "pods" / pod).mkdir(exist_ok=True)
        spec = {
            "nodeName": NODE,
            "resourceClaims": [{"name": each, "resourceClaimName": each} for each in claims],
        }
        metadata = {"name": pod, "namespace": "ns", "uid": pod}
        self.api.put("pods", {"metadata": metadata, "spec": spec, "status": {"phase": phase}})

    def remove_folder(self, pod):
        (self.rig.paths.kubelet_dir / "pods" / pod).rmdir()

    def prepare_all(self, uids):
        """`uids` has each claim's UID by its name."""
        claims = [api_pb2.Claim(namespace="ns", name=name, uid=uid) for name, uid in uids.items()]
        with self._stub() as stub:
            return stub.NodePrepareResources(api_pb2.NodePrepareResourcesRequest(claims=claims)).claims

    def prepare(self, name, *results, **details):
        """With results, it allocates the claim first."""
        if results:
            self.allocate(name, *results, **details)
        return self.prepare_all({name: f"uid-{name}"})[f"uid-{name}"]

    def unprepare(self, name, uid=None):
        claim = api_pb2.Claim(namespace="ns", name=name, uid=uid or f"uid-{name}")
        with self._stub() as stub:
            reply = stub.NodeUnprepareResources(api_pb2.NodeUnprepareResourcesRequest(claims=[claim]))
        return dict(reply.claims)[claim.uid].error

    def container(self, answer, request=None):
        """Return what a container would get now, or None if the runtime could not create it."""
        assert not answer.error
        known = {}
        for file in self.rig.paths.cdi_dir.glob("*.json"):
            spec = json.loads(file.read_bytes())
            for device in spec["devices"]:
                assert device["containerEdits"]
                known[f"{spec['kind']}={device['name']}"] = spec, device["containerEdits"]
        ids = [id for d in answer.devices if request in (None, *d.request_names) for id in d.cdi_device_ids]
        if not known.keys() >= set(ids):
            return None
        edits = [known[ids[0]][0].get("containerEdits", {}), *(known[id][1] for id in ids)]
        return Container(
            nodes={node["path"] for each in edits for node in each.get("deviceNodes", ())},
            env=dict(entry.split("=", 1) for each in edits for entry in each.get("env", ())),
            hooks=[hook["path"] for each in edits for hook in each.get("hooks", ())],
        )

    @contextlib.contextmanager
    def _stub(self):
        with sockets.channel(self.rig.paths.state_dir / "dra.sock") as channel:
            yield api_pb2_grpc.DRAPluginStub(channel)
