"""Ties the IDs in the kubelet's checkpoint to physical devices, also where another plugin made them up."""

import string
from collections.abc import Iterable, Mapping

import msgspec

from device_plugin.host.checkpoint import Entry
from device_plugin.model.device import Device
from device_plugin.node.catalogue import Catalogue

Keys = tuple[str, ...]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A checkpoint entry, and the devices behind each of its IDs."""

    entry: Entry
    keys: dict[str, Keys]  # By ID. Empty for an ID that leads to no device.
    # The kubelet lost its checkpoint, and would give these devices away under the running container.
    forgotten: bool = False

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.entry.pod_uid, self.entry.container, self.entry.resource


def resolve(entries: Iterable[Entry], catalogue: Catalogue, earlier: Iterable[Record]) -> list[Record]:
    """An adopted ID keeps its first meaning, since the numbers in its saved answer go stale."""
    meanings: dict[tuple[str, str], dict[str, Keys]] = {}
    for record in earlier:
        meanings.setdefault((record.entry.pod_uid, record.entry.resource), {}).update(record.keys)
    records = []
    # An init container's IDs come again in the main container's entry; the shorter entry says more.
    for entry in sorted(entries, key=lambda entry: len(entry.numa_nodes)):
        known = meanings.setdefault((entry.pod_uid, entry.resource), {})
        for id in entry.numa_nodes:
            if (device := catalogue.named(id)) and len(known.get(id, ())) < 2:
                offer, is_new = catalogue.offers.get(device.key), not known.get(id)
                others = _pool_mates(entry, catalogue) if offer and offer.every_device and is_new else []
                known[id] = tuple(dict.fromkeys((device.key, *others)))
        if foreign := sorted(id for id in entry.numa_nodes if not known.get(id)):
            accounted = {key for id in entry.numa_nodes for key in known.get(id, ())}
            devices = [device for device in _in_answer(entry, catalogue) if device.key not in accounted]
            known |= _adopt(foreign, entry.numa_nodes, devices)
        records.append(Record(entry=entry, keys={id: known[id] for id in entry.numa_nodes}))
    return sorted(records, key=lambda record: record.identity)


def stale_node(record: Record, catalogue: Catalogue) -> str | None:
    """Return a device node in the saved answer that no longer belongs to the record's devices."""
    own: set[str] = set()
    for key in (key for keys in record.keys.values() for key in keys):
        own.update(catalogue.devices[key].nodes)
        if offer := catalogue.offers.get(key):
            own.update(node.path for node in offer.grant.nodes)
    numbered = {node.rstrip(string.digits) for node in own}
    for node in sorted(record.entry.nodes - own):
        if node in catalogue.node_owners or node.rstrip(string.digits) in numbered:
            return node
    return None


def _pool_mates(entry: Entry, catalogue: Catalogue) -> list[str]:
    """Return the devices in the answer that are of the entry's own pool."""
    offers = (catalogue.offers.get(device.key) for device in _in_answer(entry, catalogue))
    return [offer.device.key for offer in offers if offer and offer.resource == entry.resource]


def _in_answer(entry: Entry, catalogue: Catalogue) -> list[Device]:
    """Find the devices by their nodes or, where the answer left those to the runtime, by its variables."""
    if by_node := [device for device in catalogue.present if not entry.nodes.isdisjoint(device.nodes)]:
        return by_node
    items = {(name, item) for name, value in entry.env.items() for item in value.split(",")}
    return [
        offer.device
        for offer in catalogue.pools.get(entry.resource, {}).values()
        if not offer.shared and any((each.name, each.item) in items for each in offer.grant.variables)
    ]


def _adopt(ids: list[str], numa_nodes: Mapping[str, int | None], devices: list[Device]) -> dict[str, Keys]:
    if len(ids) != len(devices):  # Such as a share of every NIC, from the shared RDMA plugin.
        return dict.fromkeys(ids, tuple(device.key for device in devices))
    # Nothing says which ID is which card. It matters only that each stays on its NUMA node.
    ids = sorted(ids, key=lambda id: numa_nodes[id] or 0)
    devices = sorted(devices, key=lambda device: device.location.numa_node or 0)
    return {id: (device.key,) for id, device in zip(ids, devices, strict=True)}
