"""Reads from a pod's spec what the checkpoint alone cannot tell about the container being admitted."""

from device_plugin.model.holds import Hold
from device_plugin.node.ledger import Ledger


def devices_in_hand(ledger: Ledger, resource: str) -> list[str]:
    """Return the recorded devices of other resources that the container has, or will inherit.

    The kubelet hands an init container's devices on without asking, and may do so after it asks for this
    resource. And a list from any plugin makes it record a container half-way. This is a hint only.
    """
    admitting: dict[str, dict[tuple[str, str], list[str]]] = {}
    for record in ledger.kubelet.live() if ledger.pods else ():
        uid, container, name = record.identity
        if uid not in ledger.pod_folders and uid in ledger.pods:  # The folder is made after the admission.
            keys = [key for each in record.keys.values() for key in each]
            admitting.setdefault(uid, {})[container, name] = keys
    for uid, recorded in admitting.items():
        reusable: dict[str, set[str]] = {}
        for limits in ledger.pods[uid].limits:
            if resource in limits.resources and (limits.container, resource) not in recorded:
                others = (name for name in limits.resources if name != resource)
                in_hand = (recorded.get((limits.container, name), reusable.get(name, ())) for name in others)
                return [key for keys in in_hand for key in keys]
            for name in limits.resources:
                got, pool = recorded.get((limits.container, name), ()), reusable.get(name, set())
                reusable[name] = pool.union(got) if limits.hands_on else pool.difference(got)
    return []


def is_handed_on(ledger: Ledger, hold: Hold) -> bool:
    """Tell whether the holder is an init container of a pod whose admission is still under way."""
    uid = hold.pod_uids[0]
    asking = [limits for limits in ledger.pods[uid].limits if hold.resource in limits.resources]
    if not any(limits.hands_on and limits.container == hold.container for limits in asking):
        return False
    recorded = {record.identity for record in ledger.kubelet.live()}
    return any((uid, limits.container, hold.resource) not in recorded for limits in asking)
