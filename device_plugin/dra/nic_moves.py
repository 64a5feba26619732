"""Reads how a claim wants its NICs in the pod, and records how the host has them."""

import ipaddress
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta

from device_plugin.dra import names
from device_plugin.dra.allocation import Allocation, Result
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import NicMove
from device_plugin.model.inventory import Offer
from device_plugin.node.snapshot import Snapshot

_SHAPE = "{interface: {name, addresses, mtu}}"


class _Interface(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"\A(?!(lo|all|default)\Z)\w[-.\w]*\Z", max_length=15)] | None = None
    addresses: Annotated[tuple[str, ...], Meta(max_length=64)] | None = None
    mtu: Annotated[int, Meta(ge=68, le=65535)] | None = None

    def __post_init__(self) -> None:
        if self.name and not self.name.isascii():
            raise ValueError("name must be ASCII")
        for address in self.addresses or ():
            if not address.partition("/")[2].isdecimal() or "%" in address:
                raise ValueError(
                    f"{address[:60]!r} is not an address with a prefix length, such as 10.0.0.2/24"
                )
            ipaddress.ip_interface(address)


class _Parameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    interface: _Interface = _Interface()


def plan(allocation: Allocation, snapshot: Snapshot) -> tuple[NicMove, ...]:
    """Raise Refusal for a config or a move that cannot be honoured."""
    offers = snapshot.inventory.offers_by_key
    moves, unmoved = [], []
    for result in allocation.results:
        wish = _wish(allocation, result)
        key, _ = names.device_of(result.device) or ("", None)
        offer = offers.get(key)
        if offer and offer.move_into_pod and not result.admin_access:
            moves.append(_move(offer, wish))
        elif wish != _Interface():
            if offer and offer.device.kind == "nic" and not result.admin_access:
                raise Refusal(
                    f"the claim configures the interface of {result.device}, which stays on the host. "
                    f"Set moveIntoPod: true in the pool of {offer.resource}, or remove the claim's config"
                )
            unmoved.append(result.request)
    if unmoved and not moves:
        raise Refusal(f"the claim configures an interface, but request {unmoved[0]} has no NIC to move")
    wanted = list(_names_and_addresses(moves))
    if twice := next((each for each in wanted if wanted.count(each) > 1), None):
        raise Refusal(f"two NICs would have {twice}. Give each NIC a request and a config of its own")
    return tuple(moves)


def _wish(allocation: Allocation, result: Result) -> _Interface:
    fields: dict[str, object] = {}
    for setting in (each for each in allocation.settings if result.is_among(each.requests)):
        try:
            interface = msgspec.convert(setting.parameters, _Parameters).interface
        except msgspec.ValidationError as error:
            raise Refusal(f"the claim's config is wrong: {error}. It takes {_SHAPE}") from error
        fields |= {name: value for name, value in msgspec.structs.asdict(interface).items() if value}
    return msgspec.structs.replace(_Interface(), **fields)


def _move(offer: Offer, wish: _Interface) -> NicMove:
    from device_plugin.host import netlink

    device = offer.device
    interface, rdma_device = device.attributes.get("ifName"), device.attributes.get("rdmaDevice")
    if device.uplink:
        raise Refusal(f"{device.address} carries the node's own traffic, so it is never moved into a pod")
    if not interface:
        raise Refusal(f"{device.address} has no network interface on the host to move into the pod")
    try:
        on_host = netlink.describe(device.key, str(interface), str(rdma_device) if rdma_device else None)
    except OSError as error:
        raise Refusal(f"cannot read interface {interface} of {device.address}: {error}") from error
    addresses = tuple(str(ipaddress.ip_interface(address)) for address in wish.addresses or ())
    return msgspec.structs.replace(on_host, name=wish.name, addresses=addresses, mtu=wish.mtu)


def _names_and_addresses(moves: list[NicMove]) -> Iterator[str]:
    for move in moves:
        yield f"the name {move.name or move.host_name}"
        yield from (f"the address {address}" for address in set(move.addresses))
