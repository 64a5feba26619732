"""What a claim can select and match on."""

import itertools
import re
from collections.abc import Mapping

from device_plugin.cluster.client import Json, clipped
from device_plugin.model.device import Device
from device_plugin.model.inventory import Offer

NUMA_NODE = "resource.kubernetes.io/numaNode"
MAX_ENTRIES = 32  # Attributes and capacities together.
MAX_TEXT = 64  # Bytes.

Value = int | str | bool | None

_NAME = re.compile(r"([a-z0-9.]{1,63}/)?[A-Za-z_][A-Za-z0-9_]{0,31}")
_SEMANTIC_VERSION = re.compile(r"((0|[1-9][0-9]{0,9})\.){2}(0|[1-9][0-9]{0,9})")
_VERSIONS = ("cudaComputeCapability", "driverVersion", "cudaDriverVersion")
_NVIDIA = (
    "uuid",
    "productName",
    "brand",
    "architecture",
    "index",
    "minor",
    "parentUUID",
    "profile",
    *_VERSIONS,
)


def of_offer(offer: Offer) -> Json:
    """Return the `attributes` and `capacity` of a device in a slice."""
    device, where = offer.device, offer.device.location
    # Shipped classes read the first three, and CEL fails on a missing attribute, so every device has them.
    # A place that is unknown is left out, so that it matches no other device's.
    values: dict[str, Value] = {
        "type": device.kind,
        "family": device.family,
        "partition": device.partition is not None,
        "resource": offer.resource,
        "model": device.model,
        NUMA_NODE: where.numa_node,
        "resource.kubernetes.io/pcieRoot": where.root,
        "resource.kubernetes.io/pciBusID": where.address,
        "pcieSwitch": where.switch,
        "island": device.island,
        **{f"group{size}": name for size, name in device.groups.items()},
        "dra.net/numaNode": where.numa_node,
        **_names_of_other_drivers(device),
    }
    values |= {name: value for name, value in device.attributes.items() if name not in values}
    values.pop("productName", None)  # It is the model.
    memory = device.attributes.get("memoryBytes")
    if device.family == "nvidia" and isinstance(memory, int) and 0 < memory < 2**63:
        capacity = {"gpu.nvidia.com/memory": {"value": str(memory)}}
        return {"attributes": typed(values, MAX_ENTRIES - 1), "capacity": capacity}
    return {"attributes": typed(values)}


def typed(values: Mapping[str, Value], limit: int = MAX_ENTRIES) -> Json:
    """Keep the first that are legal, because the API server refuses a whole slice for one that is not."""
    entries = ((name, _typed(name, value)) for name, value in values.items() if _NAME.fullmatch(name))
    return dict(itertools.islice(((name, entry) for name, entry in entries if entry), limit))


def _typed(name: str, value: Value) -> Json | None:
    if isinstance(value, bool):
        return {"bool": value}
    if isinstance(value, int):
        return {"int": value} if -(2**63) <= value < 2**63 else None
    if value is None:
        return None
    if name.rpartition("/")[2] in _VERSIONS:
        return {"version": value} if _SEMANTIC_VERSION.fullmatch(value) else None
    return {"string": clipped(value, MAX_TEXT)}


def _names_of_other_drivers(device: Device) -> dict[str, Value]:
    """With these, claims that were written for another driver run unchanged."""
    facts = device.attributes
    if device.family == "nvidia":
        own = {name: facts.get(name) for name in _NVIDIA} | {
            "productName": facts.get("productName", device.model)
        }
        kind = {"type": "gpu" if device.partition is None else "mig"}
        return {f"gpu.nvidia.com/{name}": value for name, value in (kind | own).items()}
    if device.kind == "nic":
        network: dict[str, Value] = {
            "rdma": bool(facts.get("rdma")),
            "pciAddress": device.address,
            "virtual": False,  # There it means an interface with no hardware behind it.
            "isSriovVf": device.virtual,
            "sriov": "vfCount" in facts,
            "sriovVfs": facts.get("vfCount"),
            **{name: facts.get(name) for name in ("ifName", "mac", "mtu", "rdmaDevice")},
        }
        return {f"dra.net/{name}": value for name, value in network.items()}
    return {}
