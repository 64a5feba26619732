"""Books claims and keeps their CDI specs right.

A spec is written after its claim is saved, and removed before the claim is freed. So wherever a kill
lands, no spec names a device that the ledger could give to another.
"""

import contextlib
import logging
import threading
from collections.abc import Sequence

import msgspec

from device_plugin.dra import allocation as allocations
from device_plugin.dra import constraints, edits, names, nic_moves, specs
from device_plugin.dra.allocation import Allocation
from device_plugin.dra.edits import Edits
from device_plugin.host import kubelet
from device_plugin.host.atomic import replace_file
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Claim, CpuRequest
from device_plugin.model.inventory import Inventory
from device_plugin.node.claims import variables_left_to_nri
from device_plugin.node.cpus import TURN_NRI_ON
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot

NIC_NEEDS_NRI = f"NRI is not connected, so nothing could move the NIC. {TURN_NRI_ON}"

log = logging.getLogger(__name__)


class Preparer:
    """Any thread may call any method, and every call may be repeated."""

    def __init__(self, node: Node, node_name: str) -> None:
        self._node, self._node_name = node, node_name
        self._simulated = node.paths.host_root == node.paths.simulated_root
        # By UID: what its spec was made from.
        self._written: dict[str, tuple[Claim, frozenset[str], Inventory]] = {}
        self._lock = threading.Lock()

    def prepare(self, allocation: Allocation) -> tuple[Claim, Edits]:
        """Return once the claim is saved and its spec is written, or raise Refusal."""
        specs.check_uid(allocation.uid)
        with self._lock:
            snapshot = self._node.snapshot()
            claim = allocations.to_claim(allocation, snapshot, self._node_name)
            cpus = list(allocations.cpu_requests(allocation, snapshot))
            earlier = snapshot.claims.get(claim.uid)
            if missing := edits.for_claim(claim, snapshot.inventory, simulated=self._simulated).missing:
                raise Refusal(missing[0])
            if earlier and _is_same(earlier, claim, cpus):
                claim = msgspec.structs.replace(claim, nic_moves=earlier.nic_moves)
            else:
                _check_replicas(claim)
                constraints.check(allocation, snapshot.inventory)
                if earlier:
                    self._release_earlier(earlier, claim)
                    earlier = None
                claim = msgspec.structs.replace(claim, nic_moves=nic_moves.plan(allocation, snapshot))
            if cpus or claim.nic_moves:
                claim = _for_one_pod(claim, earlier, snapshot)
            booked = self._node.prepare(claim, cpus)
            written = self._write(booked, self._node.snapshot())
        if written.missing:
            raise Refusal(written.missing[0])
        return booked, written

    def unprepare(self, uid: str) -> None:
        with self._lock:
            self._release(uid)

    def unprepare_if_unchanged(self, claim: Claim) -> None:
        """A prepare may have come since the caller found the claim deserted."""
        with self._lock:
            if self._node.snapshot().claims.get(claim.uid) == claim:
                self._release(claim.uid)

    def set_pods(self, uid: str, pods: tuple[str, ...]) -> None:
        """The kubelet does not prepare a claim again for a further pod."""
        with self._lock:
            if claim := self._node.snapshot().claims.get(uid):
                self._node.prepare(msgspec.structs.replace(claim, pods=pods))

    def refresh_specs(self) -> None:
        """A container's restart brings no prepare, but may follow a reboot or a renumbering of its cards."""
        with self._lock:
            snapshot, problem = self._node.snapshot(), None
            on_disk = specs.on_disk(self._node.paths.cdi_dir)
            for uid in on_disk.keys() - snapshot.claims.keys():
                with contextlib.suppress(OSError):
                    on_disk[uid].unlink()
            for uid, claim in snapshot.claims.items():
                wanted = claim, variables_left_to_nri(claim, snapshot), snapshot.inventory
                if uid in on_disk and self._written.get(uid) == wanted:
                    continue
                try:
                    for reason in self._write(claim, snapshot).missing[:1]:
                        log.warning("Containers of %s cannot restart: %s.", claim, reason.rstrip("."))
                except Refusal as error:
                    problem = f"Containers with claims cannot restart: {error}."
            self._node.set_notice("dra-specs", problem)

    def _release_earlier(self, earlier: Claim, claim: Claim) -> None:
        """A claim is allocated anew, under the same UID, once its last pod has left the API server."""
        folders = kubelet.pod_folders(self._node.paths) or frozenset()
        if staying := sorted(folders.intersection(earlier.pods).difference(claim.pods)):
            raise Refusal(f"pod {staying[0]} still has its earlier allocation; waiting for that pod to end")
        self._release(earlier.uid)

    def _release(self, uid: str) -> None:
        if spec := specs.on_disk(self._node.paths.cdi_dir).get(uid):
            try:
                spec.unlink(missing_ok=True)
            except OSError as error:
                raise Refusal(f"cannot remove {spec}: {error.strerror}") from error
        self._written.pop(uid, None)
        self._node.unprepare(uid)

    def _write(self, claim: Claim, snapshot: Snapshot) -> Edits:
        made = edits.for_claim(claim, snapshot.inventory, simulated=self._simulated)
        left = variables_left_to_nri(claim, snapshot)
        parts = {
            name: msgspec.structs.replace(
                part, variables=tuple(each for each in part.variables if each.name not in left)
            )
            for name, part in made.parts.items()
        }
        path = specs.path_of(self._node.paths.cdi_dir, claim.uid)
        try:
            replace_file(path, specs.render(claim, parts, made.common), mode=0o644)
        except OSError as error:
            with contextlib.suppress(OSError):  # The old one may name another's cards by now.
                path.unlink()
            raise Refusal(
                f"cannot write {path}: {error.strerror}. Free that disk, or correct --cdi-dir"
            ) from error
        self._written[claim.uid] = claim, left, snapshot.inventory
        return made


def _is_same(earlier: Claim, claim: Claim, cpus: Sequence[CpuRequest]) -> bool:
    has_its_cpus = sum(map(len, earlier.cpus.values())) == sum(request.count for request in cpus)
    return (earlier.devices, earlier.shares) == (claim.devices, claim.shares) and has_its_cpus


def _check_replicas(claim: Claim) -> None:
    for device in claim.devices:
        if device.replica is None and names.device_of(device.name) != (device.key, None):
            raise Refusal(f"device {device.name} is not offered: the config has fewer replicas now")


def _for_one_pod(claim: Claim, earlier: Claim | None, snapshot: Snapshot) -> Claim:
    if claim.nic_moves and not snapshot.nri_connected:
        raise Refusal(NIC_NEEDS_NRI)
    if earlier and len(earlier.pods) == 1 and earlier.pods[0] in claim.pods:
        return msgspec.structs.replace(claim, pods=earlier.pods)  # A latecomer takes nothing from it.
    if len(claim.pods) != 1:
        what = "a NIC that moves into the pod" if claim.nic_moves else "exclusive CPUs"
        raise Refusal(
            f"a claim with {what} serves one pod, and this one is reserved for {len(claim.pods)}. "
            "Give each pod its own, from a ResourceClaimTemplate"
        )
    return claim
