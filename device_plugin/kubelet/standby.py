"""Decides which families to leave to other plugins, and which names to take back."""

import logging
from collections.abc import Collection, Mapping

from device_plugin.kubelet.rivals import Rival, Rivals
from device_plugin.model.holds import Hold
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot

REGISTER_SECONDS = 2  # A plugin that is known only by its socket has taken its names by then.

log = logging.getLogger(__name__)


class Standby:
    def __init__(self, node: Node) -> None:
        self.muted: set[str] = set()  # Resources whose name a rival has at the kubelet, or may have.
        self._node = node
        self._rivals = Rivals(node.paths)
        self._families: dict[str, str] = {}  # Of each resource that we have listed, or would.

    def review(self, streamed: Mapping[str, Collection[str]], now: float) -> set[str]:
        """Return the resources to register anew: the kubelet forgot our client when a rival took the name."""
        snapshot = self._node.snapshot()
        self._families |= _families(snapshot)
        rivals = self._rivals.look(snapshot.inventory, streamed, now)
        displaced: set[str] = set()
        for rival in rivals:
            names = rival.resources
            if names is None and self._rivals.steady_for(now) > REGISTER_SECONDS:
                names = frozenset(name for name, family in self._families.items() if family == rival.family)
            if _would_give_twice(rival, names or (), snapshot):
                log.error(
                    "Taking the name back from %s, which cannot see the devices that our pods hold. "
                    "Remove it, or restart it once those pods have ended.",
                    rival.name,
                )
                rivals = self._rivals.overrule(rival.family)
                displaced.update(names or ())
        self._node.set_standby({rival.family: rival.name for rival in rivals})
        muted = {resource for rival in rivals for resource in rival.resources or ()}
        unsure = {rival.family for rival in rivals if rival.resources is None}
        muted |= {resource for resource, family in self._families.items() if family in unsure}
        displaced |= self.muted - muted
        self.muted = muted
        return displaced


def _would_give_twice(rival: Rival, names: Collection[str], snapshot: Snapshot) -> bool:
    """Such as a vendor's plugin with serial numbers that comes back after we have started a pod."""
    offers = {o.device.key: o for o in snapshot.inventory.offers if o.resource in names}

    def is_hidden_from_it(hold: Hold) -> bool:
        if hold.claim:
            return hold.claim.uid in snapshot.claims
        return rival.own_ids and hold.id in offers[hold.key].ids

    return any(is_hidden_from_it(hold) for hold in snapshot.holds if hold.key in offers)


def _families(snapshot: Snapshot) -> dict[str, str]:
    """A resource that is no longer offered is still listed while a pod holds some of it."""
    devices = snapshot.inventory.devices_by_key
    held = {
        hold.resource: devices[hold.key].family
        for hold in snapshot.holds
        if hold.resource and hold.key in devices
    }
    return held | {offer.resource: offer.device.family for offer in snapshot.inventory.offers}
