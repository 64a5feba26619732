"""A node's cards and NICs as one pool, in an order that makes the scheduler's first fit a good fit."""

from collections.abc import Iterator

from device_plugin.cluster.client import Json
from device_plugin.dra import attributes, names
from device_plugin.dra.publisher import in_slices
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.node.snapshot import Snapshot
from device_plugin.node.view import HoldIndex
from device_plugin.placement.devices import Layout


class DevicePool:
    """Made once for each inventory. A device keeps its slice, so that withdrawing it takes one write."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self._slices = in_slices(list(_in_order(inventory.offers)))

    def slices(self, snapshot: Snapshot) -> list[list[Json]]:
        holds = HoldIndex(snapshot.holds)
        shown = set()
        for offer, id in snapshot.claimable:
            own = offer.device.key, offer.replica(id)
            # The scheduler counts claims by name, so it misses one from before a device was split.
            if all((hold.key, hold.shared_as) == own for hold in holds.against(*own)):
                shown.add((offer.resource, id))
        return [[device for name, device in members if name in shown] for members in self._slices]


def _in_order(offers: tuple[Offer, ...]) -> Iterator[tuple[tuple[str, str], Json]]:
    """The reverse of placement's order, so that the scheduler and the kubelet start from opposite ends."""
    layout = Layout(offers)
    card_switches = {offer.device.location.switch for offer in offers if offer.device.kind != "nic"} - {None}
    for resource in sorted({offer.resource for offer in offers}):
        devices: dict[str, Json] = {}
        spare_nics: set[str] = set()
        for offer in (offer for offer in offers if offer.resource == resource):
            described = attributes.of_offer(offer)
            for number, id in enumerate(offer.ids):
                if name := names.device_name(offer.device.key, number if offer.shared else None):
                    devices[id] = {"name": name, **described}
            if offer.device.kind == "nic" and offer.device.location.switch not in card_switches:
                spare_nics.update(offer.ids)
        # A NIC with no card beside it stays last, so that the first card and the first NIC make a pair.
        backwards = layout.order(resource)[::-1]
        for id in sorted(backwards, key=spare_nics.__contains__):
            if id in devices:
                yield (resource, id), devices[id]
