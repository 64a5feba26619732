"""What the selectors of an SR-IOV plugin `resourceList` mean."""

from collections.abc import Callable

from device_plugin.config.schema import SriovResource, SriovSelectors, normal_address
from device_plugin.model.device import Device


def matching_selectors(entry: SriovResource, device: Device) -> SriovSelectors | None:
    """Return the first of the entry's selectors that takes the device. A PF with VFs is never taken."""
    if device.family != "nic" or device.attributes.get("vfCount"):
        return None
    return next((selectors for selectors in entry.selectors if _matches(selectors, device)), None)


def _matches(selectors: SriovSelectors, device: Device) -> bool:
    facts = device.attributes
    vendor, _, product = (device.pci_id or "").partition(":")
    link_type = "infiniband" if facts.get("linkLayer") == "InfiniBand" else "ether"
    lists = (
        ([text.lower() for text in selectors.vendors], vendor),
        ([text.lower() for text in selectors.devices], product),
        (selectors.drivers, device.driver),
        (selectors.pci_addresses, device.address),
        (selectors.link_types, link_type),
        (selectors.acpi_indexes, facts.get("acpiIndex")),
    )
    return (
        all(not choices or value in choices for choices, value in lists)
        and (not selectors.is_rdma or bool(facts.get("rdma")))
        and (not device.uplink or device.address in selectors.pci_addresses)
        and _has_parent(selectors.pf_names, device, "pfName", str)
        and _has_parent(selectors.root_devices, device, "pfAddress", normal_address)
    )


def _has_parent(
    choices: tuple[str, ...], device: Device, attribute: str, spell: Callable[[str], str]
) -> bool:
    """A choice names a PF, and after `#` some of its VFs: `eth0#0,2-3`."""
    index = int(device.attributes.get("vfIndex", -1))
    for choice in choices:
        parent, _, ranges = choice.partition("#")
        spans = (span.split("-") for span in ranges.split(","))
        if spell(parent) == device.attributes.get(attribute) and (
            not ranges or any(int(span[0]) <= index <= int(span[-1]) for span in spans)
        ):
            return True
    return not choices
