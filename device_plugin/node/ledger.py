"""Everything that the node knows, with what follows from it. It does no I/O."""

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterator

from device_plugin.config.schema import Config
from device_plugin.host.kubelet import Settings
from device_plugin.model.holds import Claim, Hold, Pod
from device_plugin.model.inventory import Inventory
from device_plugin.node import cpus
from device_plugin.node.catalogue import Catalogue
from device_plugin.node.kubelet_holds import KubeletHolds
from device_plugin.node.leavers import Leavers
from device_plugin.node.snapshot import NodeObject, Snapshot
from device_plugin.node.state import State
from device_plugin.node.view import View


class Ledger:
    """Not thread-safe: threads share it through a LockedLedger."""

    def __init__(self, config: Config, saved: State) -> None:
        self.config = config
        self.catalogue = Catalogue(Inventory())
        self.faults: dict[str, str] = {}
        self.standby: dict[str, str] = {}
        self.kubelet = KubeletHolds(saved.records, saved.kubelet_start)
        self.leavers = Leavers(saved.leavers)
        self.kubelet_settings = Settings()
        self.static_cpu_manager = False
        self.nri_connected: bool | None = None  # None: not tried yet.
        self.claims = {claim.uid: claim for claim in saved.claims}
        self.expected_claims: dict[str, Claim] = {}  # Allocated to this node's pods, prepared or not.
        self.pins = {(pin.pod_uid, pin.container): pin for pin in saved.pins}
        self.pods: dict[str, Pod] = {}
        self.watches_pods = False  # Without that, a finished pod looks like one that is still stopping.
        self.pod_folders: frozenset[str] = frozenset()
        self.node_object = NodeObject(addresses=saved.node_addresses)
        self.notices: dict[str, str] = {}
        self.resends: Counter[str] = Counter()
        # The kubelet may ask for an ID just after it left the list, which is no fault of the kubelet's.
        self.offered_ids: dict[str, set[str]] = {resource: set() for resource in saved.resources}
        # Pods whose devices the kubelet has offered again. Good enough for pairing, but not for DRA.
        self.released_pods: set[str] = set()

    def set_inventory(self, inventory: Inventory) -> None:
        self.catalogue = Catalogue(inventory)
        self.kubelet.resolve_again(self.catalogue)
        for resource, pool in self.catalogue.pools.items():
            self.offered_ids.setdefault(resource, set()).update(pool)

    def forget_derived(self) -> None:
        for name in ("view", "cpus"):
            self.__dict__.pop(name, None)

    @functools.cached_property
    def view(self) -> View:
        """Without the pending grants, so that an Allocate does not make it stale."""
        holds = itertools.chain(self.kubelet.recorded_holds(self.catalogue), self._claim_holds())
        return View(self.catalogue, holds, self.faults, self.standby, self.pods)

    @functools.cached_property
    def cpus(self) -> cpus.CpuView:
        inventory = self.catalogue.inventory
        blockers = {
            cpus.DISABLED: not self.config.cpu.enabled,
            cpus.STATIC_POLICY: self.static_cpu_manager,
            cpus.NO_NRI: not self.nri_connected,
        }
        return cpus.CpuView(
            blocker=next((reason for reason, applies in blockers.items() if applies), None),
            online=frozenset(cpu.id for cpu in inventory.cpus),
            reserved=cpus.reserved_cpus(inventory, self.config, self.kubelet_settings.reserved_cpus),
            exclusive=cpus.exclusive_cpus(self.claims.values(), self.pins.values()),
        )

    def is_in_use(self, hold: Hold) -> bool:
        """A claim that is only allocated has no container yet, so it yields to one that has."""
        return hold.claim is None or hold.claim.uid in self.claims

    def is_running(self, hold: Hold) -> bool:
        """Whether the holder is known to be an admitted pod that is not on its way out."""
        pod = self.pods.get(hold.pod_uids[0])
        return pod is not None and not (pod.finished or pod.deleting) and pod.uid in self.pod_folders

    def container_has(self, hold: Hold, pod_uid: str, container: str) -> bool:
        if hold.claim is None:
            return hold.container == container
        pod = self.pods.get(pod_uid)
        return pod is None or hold.claim.name in pod.claims.get(container, ())

    def snapshot(self) -> Snapshot:
        view = self.view
        if pending := self.kubelet.pending_holds():
            view = View(self.catalogue, (*view.holds.all, *pending), self.faults, self.standby, self.pods)
        listings = {
            resource: view.listing(resource, self.config.api != "dra") for resource in self.offered_ids
        }
        return Snapshot(
            config=self.config,
            inventory=self.catalogue.inventory,
            faults=self.faults,
            standby=self.standby,
            holds=view.holds.all,
            claims=dict(self.claims),
            pins=tuple(self.pins.values()),
            cpus=self.cpus,
            nri_connected=bool(self.nri_connected),
            listings={resource: lines for resource, lines in listings.items() if lines},
            resends=dict(self.resends),
            claimable=() if self.kubelet.damage else view.claimable(),
            pods=self.pods,
            node_object=self.node_object,
            notices=tuple(self._notices()),
        )

    def _claim_holds(self) -> Iterator[Hold]:
        for claim in (self.expected_claims | self.claims).values():
            pods = self.expected_claims.get(claim.uid, claim).pods  # A second pod brings no second prepare.
            for device in claim.devices:
                if not device.admin:
                    yield Hold(
                        key=device.key, api="dra", shared_as=device.replica, pod_uids=pods, claim=claim
                    )

    def _notices(self) -> Iterator[str]:
        yield from self.catalogue.inventory.notices
        yield from self.notices.values()
        if self.kubelet.damage:
            yield f"No device is offered to claims: {self.kubelet.damage}"
        for family, rival in self.standby.items():
            yield f"Standing by on {family} devices while {rival} serves them. Remove it to hand over."
        untried = self.cpus.blocker == cpus.NO_NRI and self.nri_connected is None
        if self.config.cpu.enabled and self.cpus.blocker and not untried:
            yield f"No CPUs are offered: {self.cpus.blocker}."
        policy = self.kubelet_settings.topology_policy
        if self.config.placement == "spread" and policy not in (None, "none"):
            yield (
                f"Cannot spread devices: under topologyManagerPolicy {policy} the kubelet picks the NUMA "
                "node, lowest first. Set that policy to none, or use placement: pack."
            )


class LockedLedger:
    """A ledger with its lock, its latest snapshot, and those who wait for the next one."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._listeners: list[threading.Event] = []
        self._grant_listeners: list[threading.Event] = []

    def snapshot(self) -> Snapshot:
        with self.lock:
            if self._snapshot is None:
                self._snapshot = self.ledger.snapshot()
            return self._snapshot

    def subscribe(self, wake: threading.Event, *, to_grants: bool = False) -> None:
        self._listeners = [*self._listeners, wake]
        if to_grants:
            self._grant_listeners = [*self._grant_listeners, wake]

    def unsubscribe(self, wake: threading.Event) -> None:
        self._listeners = [each for each in self._listeners if each is not wake]
        self._grant_listeners = [each for each in self._grant_listeners if each is not wake]

    @contextlib.contextmanager
    def changing(self) -> Iterator[Ledger]:
        with self.changing_quietly() as ledger:
            yield ledger
        self.wake_listeners()

    @contextlib.contextmanager
    def changing_quietly(self) -> Iterator[Ledger]:
        with self.lock:
            try:
                yield self.ledger
            finally:
                self.ledger.forget_derived()
                self._snapshot = None

    def wake_listeners(self) -> None:
        for listener in self._listeners:
            listener.set()

    def wake_grant_listeners(self) -> None:
        for listener in self._grant_listeners:
            listener.set()

    def forget_snapshot(self) -> None:
        """The caller has the lock."""
        self._snapshot = None
