"""Answers the kubelet's three questions: which devices, may it have these, and may the container start."""

from collections import Counter
from collections.abc import Collection, Sequence

from device_plugin.model import grant
from device_plugin.model.errors import Refusal, UserError
from device_plugin.model.holds import Hold
from device_plugin.node import foresight, records
from device_plugin.node.kubelet_holds import holds_of
from device_plugin.node.ledger import Ledger
from device_plugin.node.records import Keys
from device_plugin.node.view import HoldIndex


def prefer(
    ledger: Ledger,
    resource: str,
    available: Sequence[str],
    must_include: Sequence[str],
    size: int,
    now: float,
) -> list[str]:
    """Any error here fails the pod for good, so a well-formed request always gets a valid set."""
    view, kubelet = ledger.view, ledger.kubelet
    required = _known_ids(ledger, resource, must_include)
    free = _known_ids(ledger, resource, available) - required
    if not len(required) <= size <= len(required) + len(free):
        raise UserError(
            f"cannot choose {size} of {resource} from {len(required) + len(free)} devices, "
            f"{len(required)} of them required. Ask for a number between those."
        )
    kubelet.withdraw(resource, free)
    good = free & view.open_ids(resource)
    held = view.kubelet_ids.get(resource, {})
    for id in free.intersection(held):
        for hold in held[id]:
            if ledger.is_running(hold):
                good.discard(id)  # A pod-resources List has made the kubelet lose count.
            else:
                ledger.released_pods.add(hold.pod_uids[0])
    pool = ledger.catalogue.pools.get(resource, {})
    placed = {id for id in required if id in pool}
    unplaced = sorted(required - placed)
    wanted = size - len(unplaced)
    if len(good) + len(placed) < wanted:
        return [*required, *good, *sorted(free - good)][:size]
    if not pool:
        return unplaced
    return unplaced + ledger.catalogue.layout.choose(
        resource,
        wanted,
        good | placed,
        placed,
        got=kubelet.siblings(resource, now) + foresight.devices_in_hand(ledger, resource),
        taken=view.taken(kubelet.pending_holds(), ledger.released_pods),
        strategy=ledger.config.placement,
    )


def allocate(
    ledger: Ledger, resource: str, requests: Sequence[Sequence[str]], now: float
) -> list[grant.Grant]:
    """Check every container's request before any is booked."""
    checked = [_check(ledger, resource, ids) for ids in requests]
    for holds in checked:
        ledger.kubelet.grant(resource, holds, now)
    offers = ledger.catalogue.offers
    return [
        grant.merge(offers[hold.key].grant for each in holds.values() for hold in each) for holds in checked
    ]


def doubly_given(ledger: Ledger, resource: str, ids: Collection[str]) -> list[Hold]:
    """Return the holds of running pods on IDs that the kubelet is about to give out again."""
    held = ledger.view.kubelet_ids.get(resource, {})
    running = (hold for id in ids for hold in held.get(id, ()) if ledger.is_running(hold))
    return [hold for hold in running if not foresight.is_handed_on(ledger, hold)]


def devices_of(ledger: Ledger, resource: str, ids: Collection[str]) -> list[tuple[str, str | None]]:
    """Return the key and the replica of each device behind IDs that the kubelet holds."""
    held = ledger.view.kubelet_ids.get(resource, {})
    return [(hold.key, hold.shared_as) for id in ids for hold in held.get(id, ())]


def check_start(ledger: Ledger, resource: str, ids: Collection[str]) -> None:
    """Refuse a container whose saved answer would now give it a device that is not its own."""
    catalogue, view = ledger.catalogue, ledger.view
    for record in ledger.kubelet.live():
        if record.forgotten or record.entry.resource != resource or record.keys.keys() != set(ids):
            continue
        for id, keys in record.keys.items():
            if not keys or any(
                key not in catalogue.devices or key in catalogue.inventory.absent for key in keys
            ):
                raise Refusal(f"{resource} {id} is not on the host now. Bring it back, or recreate the pod.")
            for own in holds_of(resource, id, keys, catalogue):
                for other in view.holds.against(own.key, own.shared_as):
                    if other.pod_uids != (record.entry.pod_uid,) and ledger.is_in_use(other):
                        raise Refusal(
                            f"{resource} {id} is also held by {view.holder(other)}. Delete one of the pods."
                        )
        if node := records.stale_node(record, catalogue):
            raise Refusal(
                f"the devices were renumbered after this pod got {resource} {', '.join(sorted(ids))}: "
                f"{node} is no longer its own. Recreate the pod."
            )


def _known_ids(ledger: Ledger, resource: str, ids: Sequence[str]) -> set[str]:
    unique = set(ids)
    if len(unique) < len(ids):
        repeated = Counter(ids).most_common(1)[0][0]
        raise UserError(f"{resource} {repeated[:100]!r} is repeated in the request. Name each device once.")
    for id in unique.difference(ledger.offered_ids.get(resource, ())):
        if not ledger.kubelet.aliases.get((resource, id)):
            raise UserError(f"{resource} has no device {id[:100]!r}. Use an ID from the plugin's list.")
    return unique


def _check(ledger: Ledger, resource: str, ids: Sequence[str]) -> dict[str, list[Hold]]:
    _known_ids(ledger, resource, ids)
    catalogue, view = ledger.catalogue, ledger.view
    holds = {id: holds_of(resource, id, _keys(ledger, resource, id, len(ids)), catalogue) for id in ids}
    # The kubelet keeps its own IDs apart: one that it repeats is an init container's, or a gone pod's.
    pool, held = catalogue.pools.get(resource, {}), view.kubelet_ids.get(resource, {})
    pending = HoldIndex(
        hold for hold in ledger.kubelet.pending_holds() if hold.resource != resource or hold.id not in pool
    )
    for id, each in holds.items():
        wanted = [(hold.key, hold.shared_as) for hold in each]
        for other in (hold for index in (view.holds, pending) for w in wanted for hold in index.against(*w)):
            if (other.resource, other.id) != (resource, id) and (id not in held or ledger.is_in_use(other)):
                raise Refusal(f"{resource} {id} is held by {view.holder(other)}. Recreate the pod.")
    return holds


def _keys(ledger: Ledger, resource: str, id: str, request_size: int) -> Keys:
    """Return the devices that the ID gives now."""
    offers, withheld = ledger.catalogue.offers, ledger.view.withheld
    offer = ledger.catalogue.pools.get(resource, {}).get(id)
    keys = (offer.device.key,) if offer else ledger.kubelet.aliases.get((resource, id), ())
    if not keys or any(key not in offers for key in keys):
        raise Refusal(f"{resource} {id} is no longer offered. Recreate the pod.")
    for key in keys:
        if key in withheld:
            raise Refusal(f"{resource} {id} {withheld[key]}. Recreate the pod.")
        if request_size > 1 and offers[key].one_per_container:
            raise Refusal(f"{resource} is shared, and failRequestsGreaterThanOne is set. Ask for 1.")
    if offer and offer.every_device:
        together = (key for key, each in offers.items() if each.every_device and each.resource == resource)
        # A pod from before a change of pools may still have one of the others to itself.
        whole = {hold.key for hold in ledger.view.holds.all if hold.shared_as is None}
        return tuple(key for key in together if key in keys or not (key in withheld or key in whole))
    return keys
