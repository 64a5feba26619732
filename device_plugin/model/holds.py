"""Who has what: pods, claims, and their holds on devices and CPUs."""

from typing import Literal

import msgspec


class Limits(msgspec.Struct, frozen=True):
    """The extended resources in one container's limits."""

    container: str
    resources: tuple[str, ...]
    hands_on: bool = False  # An init container that ends, so that later containers reuse its devices.


class Pod(msgspec.Struct, frozen=True, kw_only=True):
    """A pod of this node, as the API server shows it."""

    uid: str  # The kubelet's: for a static pod, the one in its mirror's annotation.
    namespace: str
    name: str
    finished: bool = False  # Its phase is Succeeded or Failed.
    deleting: bool = False
    claims: dict[str, tuple[str, ...]] = {}  # By container: the names of the ResourceClaims that it uses.
    limits: tuple[Limits, ...] = ()  # In the order in which the kubelet admits them.

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class ClaimedDevice(msgspec.Struct, frozen=True, kw_only=True):
    """One result of a claim's allocation that names a card, a replica or a NIC."""

    request: str
    name: str  # In the ResourceSlice.
    key: str  # The physical device.
    replica: str | None = None  # The ID of the replica, where the device is shared.
    admin: bool = False  # Admin access sees the device and holds nothing.


class Share(msgspec.Struct, frozen=True, kw_only=True):
    """One result of a claim's allocation that holds no device: some CPUs, or an IMEX channel."""

    request: str
    name: str  # In the ResourceSlice.


class CpuRequest(msgspec.Struct, frozen=True, kw_only=True):
    request: str
    count: int
    among: frozenset[int]  # The CPUs of the DRA device that the scheduler allocated.


class NicMove(msgspec.Struct, frozen=True, kw_only=True):
    """A NIC to move into a pod: how the host names it, and how the claim wants it there."""

    key: str
    host_name: str
    mac: str | None = None
    rdma_device: str | None = None
    name: str | None = None
    addresses: tuple[str, ...] = ()
    mtu: int | None = None


class Claim(msgspec.Struct, frozen=True, kw_only=True):
    """This driver's share of an allocated ResourceClaim."""

    uid: str
    namespace: str
    name: str
    pods: tuple[str, ...] = ()  # The UIDs in its reservedFor.
    devices: tuple[ClaimedDevice, ...] = ()
    cpus: dict[str, frozenset[int]] = {}  # By request. Chosen when the claim is prepared.
    nic_moves: tuple[NicMove, ...] = ()
    shares: tuple[Share, ...] = ()

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}"


class Pin(msgspec.Struct, frozen=True, kw_only=True):
    """The exclusive CPUs of one container of a Guaranteed pod."""

    pod_uid: str
    container: str
    cpus: frozenset[int]


class Hold(msgspec.Struct, frozen=True, kw_only=True):
    """One holder's use of one device, through either API."""

    key: str
    api: Literal["device-plugin", "dra"]
    shared_as: str | None = None  # The replica's ID. None: the whole device.
    resource: str | None = None  # With `id`, what the kubelet calls it. None for a claim.
    id: str | None = None  # None too where the kubelet has lost its record of the hold.
    pod_uids: tuple[str, ...] = ()  # Empty while the kubelet is still admitting the pod.
    container: str | None = None
    claim: Claim | None = None
