"""Checks a claim against the ledger and its pods' limits, and chooses exclusive CPUs."""

from collections.abc import Iterable, Sequence

import msgspec

from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Claim, CpuRequest, Hold, Pin
from device_plugin.node.ledger import Ledger
from device_plugin.node.snapshot import Snapshot
from device_plugin.node.view import HoldIndex
from device_plugin.placement.cpus import choose_cpus


def admit(ledger: Ledger, claim: Claim, cpu_requests: Sequence[CpuRequest]) -> Claim:
    """Return the claim as it is to be booked. A repeat keeps its CPUs and its record of the host's NICs."""
    earlier = ledger.claims.get(claim.uid)
    is_repeat = earlier is not None and earlier.devices == claim.devices
    if not is_repeat:
        _check_devices(ledger, claim)
    if cpu_requests:
        _check_cpus_can_be_pinned(ledger)
    if earlier and is_repeat:
        return msgspec.structs.replace(earlier, pods=claim.pods)

    own = [device.key for device in claim.devices]
    near = _numa_nodes(ledger, own) or _numa_nodes(
        ledger, (hold.key for hold in ledger.view.holds.all if set(hold.pod_uids) & set(claim.pods))
    )
    free = ledger.cpus.offered - ledger.cpus.exclusive
    cpus: dict[str, frozenset[int]] = {}
    # The narrowest first, so that a wide request never takes the one CPU that another names.
    for request in sorted(cpu_requests, key=lambda request: len(request.among)):
        chosen = _choose(ledger, free & request.among, request.count, near)
        cpus[request.request] = cpus.get(request.request, frozenset()) | chosen
        free -= chosen
    _check_shared_cpus_remain(ledger, frozenset().union(*cpus.values()))
    return msgspec.structs.replace(claim, cpus=cpus)


def choose_pin(ledger: Ledger, pod_uid: str, container: str, count: int, running_on: frozenset[int]) -> Pin:
    """A container that runs on free CPUs alone stays on them, as after a resize or a lost state file."""
    _check_cpus_can_be_pinned(ledger)
    free = ledger.cpus.offered - ledger.cpus.exclusive
    kept = running_on if running_on <= free else frozenset()
    of_pod = [hold for hold in ledger.view.holds.all if pod_uid in hold.pod_uids]
    near = _numa_nodes(
        ledger, (hold.key for hold in of_pod if ledger.container_has(hold, pod_uid, container))
    )
    if len(kept) >= count or len(free) < count:
        cpus = _choose(ledger, kept if len(kept) >= count else free, count, near)
    else:
        inventory = ledger.catalogue.inventory
        near = near or {node.id for node in inventory.numa_nodes if node.cpus & kept}
        cpus = kept | _choose(ledger, free - kept, count - len(kept), near)
    _check_shared_cpus_remain(ledger, cpus)
    return Pin(pod_uid=pod_uid, container=container, cpus=cpus)


def variables_left_to_nri(claim: Claim, snapshot: Snapshot) -> frozenset[str]:
    """Return the variables that a limit sets too, in every container that uses the claim.

    The claim's CDI spec must leave these out. containerd appends a spec's variable after the kubelet's of
    the same name, and NRI can replace only the first of the two.
    """
    pods = [snapshot.pods.get(uid) for uid in claim.pods]
    users = [
        (pod.uid, name) for pod in pods if pod for name, used in pod.claims.items() if claim.name in used
    ]
    if not users or not all(pods):
        return frozenset()
    names: dict[tuple[str, str | None], set[str]] = {user: set() for user in users}
    offers = snapshot.inventory.offers_by_key
    for hold in snapshot.holds:
        if hold.pod_uids and (user := (hold.pod_uids[0], hold.container)) in names and hold.key in offers:
            names[user].update(offers[hold.key].grant.env)
    return frozenset(set.intersection(*names.values()))


def _check_devices(ledger: Ledger, claim: Claim) -> None:
    view = ledger.view
    if claim.devices and ledger.kubelet.damage:
        raise Refusal(f"the devices' holders are unknown: {ledger.kubelet.damage}")
    pending = HoldIndex(ledger.kubelet.pending_holds())
    for device in claim.devices:
        if device.admin:
            continue
        if device.key in view.withheld:
            raise Refusal(f"device {device.name} {view.withheld[device.key]}")
        others: list[Hold] = view.holds.against(device.key, device.replica)
        for other in others + pending.against(device.key, device.replica):
            if ledger.is_in_use(other) and not (other.claim and other.claim.uid == claim.uid):
                raise Refusal(
                    f"device {device.name} is held by {view.holder(other)}; waiting for it to be free"
                )


def _check_cpus_can_be_pinned(ledger: Ledger) -> None:
    if ledger.cpus.blocker:
        raise Refusal(f"no CPUs are offered: {ledger.cpus.blocker}")


def _check_shared_cpus_remain(ledger: Ledger, chosen: frozenset[int]) -> None:
    """The reserved CPUs see to this, unless they were given away before the config named them."""
    if chosen and chosen >= ledger.cpus.shared:
        raise Refusal("no CPU would be left for other containers, since the reserved ones are still held")


def _numa_nodes(ledger: Ledger, keys: Iterable[str]) -> set[int]:
    devices = (ledger.catalogue.devices.get(key) for key in keys)
    return {d.location.numa_node for d in devices if d and d.location.numa_node is not None}


def _choose(ledger: Ledger, free: frozenset[int], count: int, near: set[int]) -> frozenset[int]:
    inventory = ledger.catalogue.inventory
    strategy = ledger.config.placement
    chosen = choose_cpus(inventory.cpus, inventory.numa_nodes, free, count, near=near, strategy=strategy)
    if chosen is None:
        raise Refusal(f"{count} exclusive CPUs are wanted, and only {len(free)} are free")
    return chosen
