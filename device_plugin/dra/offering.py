"""Finds out whether the cluster serves DRA, and keeps the node's ResourceSlices in step with the ledger."""

import logging
import time
from collections.abc import Callable

from device_plugin.cluster.client import DRA, ApiError
from device_plugin.cluster.link import NodeLink
from device_plugin.cluster.watch import Backoff
from device_plugin.dra import cpu_devices, names
from device_plugin.dra.device_pool import DevicePool
from device_plugin.dra.publisher import CannotShare, Pools, Publisher
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot

# An upgrade is rare and slow, so a cluster with no DRA is asked less and less often.
FIRST_RECHECK = 4.0
LAST_RECHECK = 60.0

NOT_SERVED = (
    "api: dra needs resource.k8s.io/v1, which this cluster does not serve, so no device is offered. "
    "Upgrade to Kubernetes 1.34 or later, or use api: auto."
)
SINGLE_CPUS = (
    "CPUs are offered one by one, because the API server drops allowMultipleAllocations. Ask for them with "
    "count, at most 32 in a claim, or turn on the feature gate DRAConsumableCapacity."
)

log = logging.getLogger(__name__)


class Offering:
    def __init__(self, node: Node, link: NodeLink, found_dra: Callable[[], None]) -> None:
        self.is_served = False
        self._node, self._link, self._found_dra = node, link, found_dra
        self._loop = Loop("dra-slices", self._step, None)
        self._publisher = Publisher(link.client, link.node_name, self._loop.wake.set, self._watch_trouble)
        self._devices: DevicePool | None = None
        self._group_cpus = True
        self._kubelet_refuses = False
        self._backoff = Backoff()
        self._recheck = FIRST_RECHECK
        self._not_before = 0.0

    def start(self) -> None:
        self._node.subscribe(self._loop.wake, to_grants=True)
        self._loop.start()

    def stop(self) -> None:
        """The slices stay, for the next agent. The kubelet deletes them if none comes."""
        self._node.unsubscribe(self._loop.wake)
        self._loop.stop(patience=0.2)
        self._publisher.stop()

    def set_kubelet_refuses(self, refuses: bool) -> None:
        """A kubelet that is older than its API server could not run the pods that slices would bring."""
        self._kubelet_refuses = refuses
        self._loop.wake.set()

    def _step(self) -> None:
        if self._not_before <= time.monotonic():
            action = "publish resourceslices"
            try:
                pause = None if self.is_served else self._look_for_dra()
                if self.is_served:
                    self._publish()
                self._link.report(action, None)
                self._backoff.reset()
            except ApiError as error:
                # A 404 or a 409 is a race with the kubelet's wipe, which the watch is about to show.
                self._link.report(action, None if error.status in (404, 409) else error)
                pause = self._backoff.next()
            self._not_before = 0 if pause is None else time.monotonic() + pause
        self._loop.period = max(0, self._not_before - time.monotonic()) if self._not_before else None

    def _look_for_dra(self) -> float | None:
        snapshot = self._node.snapshot()
        api = snapshot.config.api
        # While a claim keeps the driver registered, the kubelet will not delete the slices for us.
        if api == "device-plugin" and not any(hold.claim for hold in snapshot.holds) and not snapshot.claims:
            self._node.set_notice("dra", None)
            return None
        self.is_served = self._link.client.find(DRA) is not None
        self._node.set_notice("dra", NOT_SERVED if api == "dra" and not self.is_served else None)
        if not self.is_served:
            pause, self._recheck = self._recheck, min(LAST_RECHECK, self._recheck * 2)
            return pause
        log.info("The cluster serves DRA.")
        self._publisher.start()
        self._found_dra()
        return None

    def _publish(self) -> None:
        snapshot, node_name = self._node.snapshot(), self._link.node_name
        if snapshot.node_object.uid is None:
            return
        owner = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": snapshot.node_object.uid}
        pools = self._pools(snapshot)
        try:
            self._publisher.publish(pools, {pool: {"nodeName": node_name} for pool in pools}, owner)
        except CannotShare:
            self._group_cpus = False
            self._publish()
            return
        self._node.set_notice(
            "dra-cpus", SINGLE_CPUS if names.node_pool(node_name, "cpus") in pools else None
        )
        dropped = ", ".join(self._publisher.dropped_fields)
        self._node.set_notice(
            "dra-fields",
            f"The API server drops {dropped} from ResourceSlices, so no claim can rely on that. "
            "Check its feature gates and admission webhooks."
            if dropped
            else None,
        )

    def _pools(self, snapshot: Snapshot) -> Pools:
        if snapshot.config.api == "device-plugin" or self._kubelet_refuses:
            return {}
        if self._devices is None or self._devices.inventory is not snapshot.inventory:
            self._devices = DevicePool(snapshot.inventory)
        slices = self._devices.slices(snapshot)
        devices = {names.node_pool(self._link.node_name): slices} if slices else {}
        return devices | cpu_devices.pools(snapshot, self._link.node_name, grouped=self._group_cpus)

    def _watch_trouble(self, error: ApiError | None) -> None:
        self._link.report("list and watch resourceslices", error)
        if error is None:  # The server may have come back with other feature gates.
            self._group_cpus = True
            self._not_before = 0
            self._loop.wake.set()
