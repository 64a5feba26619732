"""Checks a claim's constraints against what it was given. The scheduler of 1.34 breaks distinctAttribute."""

from device_plugin.cluster.client import Json
from device_plugin.dra import attributes, cpu_devices, names
from device_plugin.dra.allocation import Allocation
from device_plugin.model.errors import Refusal
from device_plugin.model.inventory import Inventory
from device_plugin.model.paths import DRIVER


def check(allocation: Allocation, inventory: Inventory) -> None:
    """Devices of other drivers, and attributes that a device has lost since, cannot be judged here."""
    for constraint in allocation.constraints:
        attribute = constraint.match_attribute or constraint.distinct_attribute or ""
        seen: list[tuple[str, Json]] = []
        for result in (each for each in allocation.results if each.is_among(constraint.requests)):
            value = _attributes(result.device, inventory).get(attribute.removeprefix(f"{DRIVER}/"))
            if value is None:
                continue
            for other, theirs in seen:
                if (theirs == value) != bool(constraint.match_attribute):
                    kind = "matchAttribute" if constraint.match_attribute else "distinctAttribute"
                    raise Refusal(
                        f"the allocation breaks its {kind} on {attribute}: {other} has {_shown(theirs)} "
                        f"and {result.device} has {_shown(value)}. Choose the devices with selectors, "
                        "and recreate the pod"
                    )
            seen.append((result.device, value))


def _attributes(name: str, inventory: Inventory) -> Json:
    if cpu_devices.is_cpu_device(name):
        found = cpu_devices.attributes_of(name, cpu_devices.cpus_of(name, inventory.cpus))
        del found["dra.cpu/numCPUs"]  # In the slice it leaves out reserved CPUs.
        return found
    key, _ = names.device_of(name) or ("", None)
    offer = inventory.offers_by_key.get(key)
    return attributes.of_offer(offer)["attributes"] if offer else {}


def _shown(value: Json) -> str:
    return str(next(iter(value.values())))
