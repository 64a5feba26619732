"""Who may have which device, and so what the kubelet and the scheduler are shown."""

from collections.abc import Collection, Iterable, Mapping

from device_plugin.model.device import card_of
from device_plugin.model.holds import Hold, Pod
from device_plugin.model.inventory import Offer
from device_plugin.node.catalogue import Catalogue
from device_plugin.node.snapshot import Listed


class HoldIndex:
    """Finds the holds that stand in the way of a device or one of its replicas."""

    def __init__(self, holds: Iterable[Hold]) -> None:
        self.all = tuple(holds)
        self._by_key: dict[str, list[Hold]] = {}
        self._partitions: dict[str, list[Hold]] = {}
        self._exact: dict[tuple[str, str | None], list[Hold]] = {}
        for hold in self.all:
            self._by_key.setdefault(hold.key, []).append(hold)
            self._exact.setdefault((hold.key, hold.shared_as), []).append(hold)
            if (card := card_of(hold.key)) != hold.key:
                self._partitions.setdefault(card, []).append(hold)

    def against(self, key: str, replica: str | None) -> list[Hold]:
        """A whole card and its partitions exclude each other; its mode can change under a pod."""
        card = card_of(key)
        overlapping = self._partitions.get(card, []) if key == card else self._by_key.get(card, [])
        if replica is None:
            return self._by_key.get(key, []) + overlapping
        return self._exact.get((key, None), []) + self._exact.get((key, replica), []) + overlapping


class View:
    """Derived from the ledger once per change, so that an RPC only looks things up."""

    def __init__(
        self,
        catalogue: Catalogue,
        holds: Iterable[Hold],
        faults: Mapping[str, str],
        standby: Mapping[str, str],
        pods: Mapping[str, Pod],
    ) -> None:
        self._catalogue = catalogue
        self._faults = faults
        self._pods = pods
        self._standby = standby
        self.holds = HoldIndex(holds)
        # Why a device is given to nobody new, by key.
        self.withheld = {
            **dict.fromkeys(catalogue.inventory.cordoned, "is cordoned in the config"),
            **{key: f"is unhealthy: {fault}" for key, fault in faults.items()},
            **{
                key: f"is left to {standby[device.family]}"
                for key, device in catalogue.devices.items()
                if device.family in standby
            },
        }
        self.kubelet_ids: dict[str, dict[str, list[Hold]]] = {}  # By resource, then ID.
        for hold in self.holds.all:
            if hold.resource and hold.id:
                self.kubelet_ids.setdefault(hold.resource, {}).setdefault(hold.id, []).append(hold)
        self._open_ids: dict[str, frozenset[str]] = {}

    def _in_the_way(self, offer: Offer, id: str) -> list[Hold]:
        """Return the holds that the kubelet would not see as being on this ID."""
        holds = self.holds.against(offer.device.key, offer.replica(id))
        return [hold for hold in holds if (hold.resource, hold.id) != (offer.resource, id)]

    def open_ids(self, resource: str) -> frozenset[str]:
        """Return the IDs that only the kubelet's own bookkeeping could stand in the way of."""
        if resource not in self._open_ids:
            self._open_ids[resource] = frozenset(
                id
                for id, offer in self._catalogue.pools.get(resource, {}).items()
                if offer.device.key not in self.withheld and not self._in_the_way(offer, id)
            )
        return self._open_ids[resource]

    def listing(self, resource: str, with_offers: bool) -> tuple[Listed, ...]:
        """A withheld device stays listed: without it, `restricted` would admit a set across NUMA nodes."""
        held = self.kubelet_ids.get(resource, {})
        pool = self._catalogue.pools.get(resource, {}) if with_offers else {}
        # A card that another plugin's pod holds is listed once, under the ID that the kubelet knows.
        renamed = {
            hold.key for id in held.keys() - pool.keys() for hold in held[id] if hold.shared_as is None
        }
        lines = {
            id: Listed(id, id in self.open_ids(resource), self._hint(offer.device.key))
            for id, offer in pool.items()
            if offer.device.family not in self._standby and (offer.shared or offer.device.key not in renamed)
        }
        for id, holds in held.items():
            # Unless it is faulty it must be Healthy, or the next kubelet restart fails its pod.
            well = any(hold.key in self._catalogue.devices and hold.key not in self._faults for hold in holds)
            hints = {self._hint(hold.key) for hold in holds}
            lines[id] = Listed(id, well, hints.pop() if len(hints) == 1 else None)
        return tuple(lines.values())

    def claimable(self) -> tuple[tuple[Offer, str], ...]:
        """What a claim holds stays in, since the scheduler counts that itself."""
        return tuple(
            (offer, id)
            for offer in self._catalogue.inventory.offers
            if offer.device.key not in self.withheld
            for id in offer.ids
            if all(hold.claim for hold in self.holds.against(offer.device.key, offer.replica(id)))
        )

    def taken(self, pending: Iterable[Hold], released_pods: Collection[str]) -> frozenset[str]:
        """Return the devices that are no use as a partner. A shared device always has room."""
        holds = [hold for hold in self.holds.all if not (hold.pod_uids and hold.pod_uids[0] in released_pods)]
        return frozenset(self.withheld).union(
            hold.key for hold in (*holds, *pending) if hold.shared_as is None
        )

    def holder(self, hold: Hold) -> str:
        if hold.claim:
            return str(hold.claim)
        if not hold.pod_uids:
            return f"a pod that the kubelet is admitting, as {hold.resource}"
        pod = self._pods.get(hold.pod_uids[0], hold.pod_uids[0])
        return f"container {hold.container} of pod {pod}, as {hold.resource}"

    def _hint(self, key: str) -> int | None:
        device, offer = self._catalogue.devices.get(key), self._catalogue.offers.get(key)
        if offer:
            return offer.numa_hint
        return device.location.numa_node if device else None
