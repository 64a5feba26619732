"""The names of devices, pools and slices.

An allocation outlives the slice that it came from. So a device's name alone leads back to its hardware.
"""

import hashlib
import re

from device_plugin.model.inventory import Offer

IMEX_POOLS = "imex/"

_DEVICE = re.compile(
    r"pci-([0-9a-f]{4,8})-([0-9a-f]{2})-([0-9a-f]{2})-([0-7])"
    r"(?:-part-([-a-z0-9]+?))?(?:-replica-(0|[1-9][0-9]{0,5}))?"
)
_CHANNEL = re.compile(r"imex-channel-(0|[1-9][0-9]{0,5})")
_MAX_LABEL = 63


def device_name(key: str, replica: int | None) -> str | None:
    """Return None for a key that no legal name leads back to."""
    address, _, partition = key.partition("/")
    name = "pci-" + re.sub("[:.]", "-", address)
    name += f"-part-{partition}" if partition else ""
    name += "" if replica is None else f"-replica-{replica}"
    is_legal = len(name) <= _MAX_LABEL and not name.endswith("-")
    return name if is_legal and device_of(name) == (key, replica) else None


def device_of(name: str) -> tuple[str, int | None] | None:
    """Return the device's key and the replica's number."""
    match = _DEVICE.fullmatch(name)
    if not match:
        return None
    domain, bus, slot, function, partition, replica = match.groups()
    key = f"{domain}:{bus}:{slot}.{function}" + (f"/{partition}" if partition else "")
    return key, None if replica is None else int(replica)


def replica_id(offer: Offer | None, number: int | None) -> str | None:
    """Return None if the offer has no such replica."""
    return (
        offer.ids[number]
        if offer and offer.shared and number is not None and number < len(offer.ids)
        else None
    )


def channel_name(number: int) -> str:
    return f"imex-channel-{number}"


def channel_of(name: str) -> int | None:
    match = _CHANNEL.fullmatch(name)
    return int(match[1]) if match else None


def node_pool(node_name: str, part: str | None = None) -> str:
    """A pool's name has at most 253 characters, and so may a node's."""
    base = node_name if len(node_name) <= 200 else _tag(node_name)
    return f"{base}/{part}" if part else base


def is_pool_of(node_name: str, pool: str) -> bool:
    return pool.partition("/")[0] == node_pool(node_name)


def domain_pool(cluster_uuid: str, clique: str) -> str:
    return IMEX_POOLS + _tag(f"{cluster_uuid}/{clique}")


def slice_name(pool: str, index: int) -> str:
    return f"dra-numa-{_tag(pool)}-{index}"


def _tag(text: str) -> str:
    """Return a DNS label that shows how any text starts, and differs when the text does."""
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    return "-".join([*re.findall("[a-z0-9]+", text[:48].lower()), digest])[-_MAX_LABEL:].lstrip("-")
