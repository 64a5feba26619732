"""The node at one instant, as the faces read it."""

import msgspec

from device_plugin.config.schema import Config
from device_plugin.model.holds import Claim, Hold, Pin, Pod
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.node.cpus import CpuView


class Listed(msgspec.Struct, frozen=True):
    """One line of the kubelet's list."""

    id: str
    healthy: bool
    numa_node: int | None


class NodeObject(msgspec.Struct, frozen=True, kw_only=True):
    """What the API server says of this node."""

    uid: str | None = None
    labels: dict[str, str] = {}
    addresses: tuple[str, ...] = ()


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    config: Config
    inventory: Inventory
    faults: dict[str, str]  # By device key.
    standby: dict[str, str]  # By family: the other plugin that serves it.
    holds: tuple[Hold, ...]  # Through both APIs, with claims that are allocated but not yet prepared.
    claims: dict[str, Claim]  # Prepared ones, by UID.
    pins: tuple[Pin, ...]
    cpus: CpuView
    nri_connected: bool
    listings: dict[str, tuple[Listed, ...]]  # What the kubelet is shown, by resource.
    resends: dict[str, int]  # By resource. When it rises, the list must be sent even if it is the same.
    claimable: tuple[tuple[Offer, str], ...]  # What the scheduler is shown: each offer with one of its IDs.
    pods: dict[str, Pod]  # By UID. Empty without an API server.
    node_object: NodeObject
    notices: tuple[str, ...]  # Everything that the operator should know of now.
