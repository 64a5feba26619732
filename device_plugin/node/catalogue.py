"""An inventory, indexed by every name that a device can be asked for by."""

import functools
import string

from device_plugin.model.device import Device
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.placement.devices import Layout


class Catalogue:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.devices = inventory.devices_by_key
        self.offers = inventory.offers_by_key
        self.pools: dict[str, dict[str, Offer]] = {}  # By resource, then ID.
        for offer in inventory.offers:
            self.pools.setdefault(offer.resource, {}).update(dict.fromkeys(offer.ids, offer))
        # The numbers of a device that is gone may be another's by now.
        self.present = [device for device in inventory.devices if device.key not in inventory.absent]
        self.node_owners = {node: device for device in self.present for node in device.nodes}
        self._by_id = {device.id: device for device in inventory.devices}
        self._by_stem = {device.replica_stem: device for device in inventory.devices}

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.inventory.offers)

    def named(self, id: str) -> Device | None:
        """Return the device that has this ID, or a replica with it under any config."""
        return self._by_id.get(id) or self._by_stem.get(id.rstrip(string.digits))

    def is_share(self, resource: str, id: str, key: str) -> bool:
        """Tell whether the ID stands for a share of the device, and not for all of it."""
        device, offer = self.named(id), self.offers.get(key)
        if offer is None or not offer.shared:
            return device is not None and id != device.id
        if device is None:  # Another plugin's ID means what our pool of that name means.
            return offer.resource == resource
        return id != device.id or id == offer.ids[0]  # An Intel card's own ID is also its first replica's.
