"""Reads a ResourceClaim, and translates this driver's results into the ledger's terms."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from device_plugin.cluster.client import DRA, Client, Json, path
from device_plugin.dra import cpu_devices, names
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Claim, ClaimedDevice, CpuRequest, Share
from device_plugin.model.paths import DRIVER
from device_plugin.node.snapshot import Snapshot

_DRANET = "dra.net"
_WHOLE_QUANTITY = re.compile(r"([1-9][0-9]{0,5})(k|Ki)?")


class Result(msgspec.Struct, frozen=True, rename="camel"):
    request: str  # `parent/sub` where the request lists alternatives.
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, str] = {}

    @property
    def parent(self) -> str:
        """The request as a container names it."""
        return self.request.partition("/")[0]

    def is_among(self, requests: Collection[str]) -> bool:
        """A constraint or a config that names no request applies to all."""
        return not requests or self.request in requests or self.parent in requests


class Constraint(msgspec.Struct, frozen=True, rename="camel"):
    requests: tuple[str, ...] = ()
    match_attribute: str | None = None
    distinct_attribute: str | None = None


class Setting(msgspec.Struct, frozen=True):
    """One opaque config, from the class or the claim. A later one wins."""

    requests: tuple[str, ...]
    parameters: Any


class Allocation(msgspec.Struct, frozen=True, kw_only=True):
    """What concerns this driver in a ResourceClaim."""

    uid: str
    namespace: str
    name: str
    is_allocated: bool
    pods: tuple[str, ...]  # Its reservedFor, which may name pods of other nodes.
    results: tuple[Result, ...]
    constraints: tuple[Constraint, ...]
    settings: tuple[Setting, ...]


def fetch(client: Client, namespace: str, name: str) -> Allocation | None:
    """Return None if there is no such claim. Raises ApiError, and Refusal for one that cannot be read."""
    item = client.find(path(f"{DRA}/namespaces", namespace, "resourceclaims", name))
    try:
        return None if item is None else _read(item)
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(f"the claim cannot be read: {error!r}") from error


def _read(item: Json) -> Allocation:
    metadata, status = item["metadata"], item.get("status", {})
    allocated = status.get("allocation", {}).get("devices", {})
    results = msgspec.convert(allocated.get("results", ()), tuple[Result, ...])
    # A claim that was written for dranet addresses its config to that driver.
    drivers = {DRIVER, _DRANET} - {result.driver for result in results if result.driver != DRIVER}
    constraints = item.get("spec", {}).get("devices", {}).get("constraints", ())
    return Allocation(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        is_allocated="allocation" in status,
        pods=tuple(each["uid"] for each in status.get("reservedFor", ()) if each["resource"] == "pods"),
        results=tuple(result for result in results if result.driver == DRIVER),
        constraints=msgspec.convert(constraints, tuple[Constraint, ...]),
        settings=tuple(
            Setting(tuple(each.get("requests", ())), each["opaque"].get("parameters"))
            for each in allocated.get("config", ())
            if each.get("opaque", {}).get("driver") in drivers
        ),
    )


def to_claim(allocation: Allocation, snapshot: Snapshot, node_name: str) -> Claim:
    """Raise Refusal for a result that is not this node's. A device need not be on offer."""
    offers = snapshot.inventory.offers_by_key
    earlier = snapshot.claims.get(allocation.uid)
    booked_replicas = {device.name: device.replica for device in earlier.devices} if earlier else {}
    devices, shares = [], []
    for result in allocation.results:
        name = result.device
        if result.pool.startswith(names.IMEX_POOLS) and names.channel_of(name) is not None:
            shares.append(Share(request=result.parent, name=name))
        elif not names.is_pool_of(node_name, result.pool):
            raise Refusal(f"device {name} is in pool {result.pool}, which is not on node {node_name}")
        elif cpu_devices.is_cpu_device(name):
            shares.append(Share(request=result.parent, name=name))
        elif found := names.device_of(name):
            key, number = found
            replica = booked_replicas.get(name) or names.replica_id(offers.get(key), number)
            admin = bool(result.admin_access)
            devices.append(
                ClaimedDevice(request=result.parent, name=name, key=key, replica=replica, admin=admin)
            )
        else:
            raise Refusal(f"this driver has no device named {name}")
    return Claim(
        uid=allocation.uid,
        namespace=allocation.namespace,
        name=allocation.name,
        pods=allocation.pods,
        devices=tuple(devices),
        shares=tuple(shares),
    )


def cpu_requests(allocation: Allocation, snapshot: Snapshot) -> Iterator[CpuRequest]:
    for result in allocation.results:
        if cpu_devices.is_cpu_device(result.device) and not result.admin_access:
            among = frozenset(cpu.id for cpu in cpu_devices.cpus_of(result.device, snapshot.inventory.cpus))
            count = _consumed(result) if cpu_devices.is_group(result.device) else 1
            yield CpuRequest(request=result.parent, count=count, among=among)


def _consumed(result: Result) -> int:
    amount = result.consumed_capacity.get(cpu_devices.CAPACITY)
    if amount is None:
        raise Refusal(
            f"the scheduler did not say how many CPUs of {result.device} the claim gets. "
            "Turn on the feature gate DRAConsumableCapacity in the scheduler too"
        )
    match = _WHOLE_QUANTITY.fullmatch(amount)
    if not match:
        raise Refusal(f"{cpu_devices.CAPACITY} must be a whole number of CPUs, not {amount[:40]!r}")
    return int(match[1]) * {None: 1, "k": 1000, "Ki": 1024}[match[2]]
