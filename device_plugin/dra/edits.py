"""What a claim's containers get: one CDI device for each result, worked out from the host as it is now."""

import os

import msgspec

from device_plugin.dra import names
from device_plugin.model.cpus import format_list
from device_plugin.model.grant import DeviceNode, Grant, Variable, merge
from device_plugin.model.holds import Claim, ClaimedDevice, Share
from device_plugin.model.inventory import Inventory
from device_plugin.model.marks import mark

WHOLE_CLAIM = "all"  # The part that a container gets last, unless it names a request.

NO_IMEX = (
    "this node has no IMEX channels. Set nvidia.imex: true in the config, "
    "and load a driver that lists nvidia-caps-imex-channels in /proc/devices"
)


class Edits(msgspec.Struct, frozen=True, kw_only=True):
    """A result's part is named by its place among the claim's devices and shares."""

    parts: dict[str, Grant]
    common: Grant  # Hooks, which must run once however many cards there are.
    missing: tuple[str, ...]  # Why a result has no part. A container that needs it then fails to start.


def entries(claim: Claim) -> dict[str, ClaimedDevice | Share]:
    results: list[ClaimedDevice | Share] = [*claim.devices, *claim.shares]
    return {str(place): entry for place, entry in enumerate(results)}


def for_claim(claim: Claim, inventory: Inventory, *, simulated: bool) -> Edits:
    offers = inventory.offers_by_key
    grants: dict[str, Grant] = {}
    by_request: dict[str, list[Grant]] = {}
    missing = []
    results = entries(claim)
    for part, entry in results.items():
        if isinstance(entry, ClaimedDevice):
            # The numbers of a device that is gone may be another's by now.
            if entry.key in inventory.absent or entry.key not in offers:
                reason = inventory.absent.get(entry.key) or inventory.not_offered.get(entry.key)
                missing.append(f"device {entry.name} is not offered: {reason or 'it is not on this node'}")
                continue
            grants[part] = offers[entry.key].grant
        elif (channel := names.channel_of(entry.name)) is None:
            cpus = format_list(claim.cpus.get(entry.request, ()))
            grants[part] = Grant(variables=(Variable(f"DRA_CPUSET_{claim.uid}", cpus),) if cpus else ())
        elif inventory.imex_major is None:
            missing.append(NO_IMEX)
            continue
        else:
            grants[part] = Grant(nodes=(_channel_node(channel, inventory.imex_major, simulated),))
        marked = Grant(variables=(mark(claim.uid, entry.request),))
        by_request.setdefault(entry.request, [marked]).append(grants[part])

    # The runtime keeps the last value of a variable, so each part has the lists of its whole request.
    variables = {request: merge(each).variables for request, each in by_request.items()}
    parts = {
        part: msgspec.structs.replace(grant, variables=variables[results[part].request], hooks=())
        for part, grant in grants.items()
    }
    whole = merge(grant for each in by_request.values() for grant in each)
    if whole.variables:
        parts[WHOLE_CLAIM] = Grant(variables=whole.variables)
    return Edits(parts=parts, common=Grant(hooks=whole.hooks), missing=tuple(missing))


def needs_whole_claim_part(edits: Edits) -> bool:
    """Whether two requests fill the same variable, so that the last one's list would leave cards out."""
    whole = edits.parts[WHOLE_CLAIM].env
    return any(whole.get(name) != value for part in edits.parts.values() for name, value in part.env.items())


def _channel_node(channel: int, major: int, simulated: bool) -> DeviceNode:
    # NVIDIA's driver makes no such node, so the runtime makes it from the numbers.
    path = f"/dev/nvidia-caps-imex-channels/channel{channel}"
    return DeviceNode(path, os.devnull) if simulated else DeviceNode(path, path, (major, channel))
