"""The labels by which workloads select a node for its devices."""

import re
from collections import Counter

from device_plugin.model.device import Device
from device_plugin.model.inventory import Inventory
from device_plugin.model.nvidia import DOMAIN_LABELS
from device_plugin.model.paths import DRIVER

# Labels under these that the node no longer deserves are removed. The operator's dra.numa/config is not ours.
OWNED_PREFIXES = (
    *(f"{DRIVER}/{name}" for name in ("gaudi.", "gpu.", "nic.", "numa-nodes")),
    *DOMAIN_LABELS,
)


def node_labels(inventory: Inventory) -> dict[str, str]:
    kinds: dict[str, dict[str, Device]] = {}  # By kind, then address, so that partitions count once.
    for offer in inventory.offers:
        kinds.setdefault(offer.device.kind, {}).setdefault(offer.device.address, offer.device)
    labels = {}
    for kind, devices in kinds.items():
        models = {device.model for device in devices.values()}
        per_node = Counter(device.location.numa_node for device in devices.values())
        labels[f"{kind}.model"] = models.pop() if len(models) == 1 else "mixed"
        labels[f"{kind}.count"] = str(len(devices))
        if None not in per_node:
            labels[f"{kind}.per-numa-node"] = str(max(per_node.values()))
    if kinds:
        labels["numa-nodes"] = str(inventory.nodes_with_cpus or 1)
    return {f"{DRIVER}/{name}": _legal(value) for name, value in labels.items()} | inventory.labels


def _legal(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-_.")[:63].rstrip("-_.")
