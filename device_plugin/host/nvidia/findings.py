"""What NVML and the kernel have said about the cards. It outlives the children."""

import time
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from device_plugin.host.nvidia import xids
from device_plugin.host.nvidia.messages import Answer, Event
from device_plugin.model.nvidia import Card, Checkup, Xid


class Findings:
    def __init__(self, root: Path) -> None:
        self.cards: dict[str, Card] = {}
        self.checkups: dict[str, Checkup] = {}
        self.refusals: dict[str, str] = {}
        self.answered: set[str] = set()
        self._root = root
        self._xids: dict[tuple[object, ...], Xid] = {}
        self._energy: dict[str, int] = {}

    @property
    def xids(self) -> tuple[Xid, ...]:
        return tuple(self._xids.values())

    def take(self, message: Answer | Event) -> None:
        address = message.address
        if isinstance(message, Event):
            if xids.is_fatal(message.code):
                self._take_event(message)
            return
        self.answered.add(address)
        self.refusals.pop(address, None)
        if message.refusal:
            self.refusals[address] = message.refusal
        if message.card:
            self.cards[address] = message.card
        if checkup := message.checkup:
            if self._is_news(address, checkup):
                self.checkups[address] = checkup
            if checkup.energy is not None:
                self._energy[address] = checkup.energy

    def add(self, xid: Xid) -> None:
        self._xids[xid.address, xid.code, xid.gi, xid.ci] = xid

    def drop_cleared(self) -> None:
        for key, xid in list(self._xids.items()):
            if xids.is_cleared(self._root, xid, self.checkups.get(xid.address)):
                del self._xids[key]

    def forget_health(self, address: str) -> None:
        """The driver has let go of the card, or taken it anew."""
        self.answered.discard(address)
        for values in (self.checkups, self.refusals, self._energy):
            values.pop(address, None)

    def keep_slices(self, address: str, instances: Collection[str]) -> None:
        """Forget destroyed slices for good: a new one may take the same numbers under another UUID."""
        if card := self.cards.get(address):
            slices = tuple(mig for mig in card.slices if f"gi{mig.gi}/ci{mig.ci}" in instances)
            self.cards[address] = replace(card, slices=slices)

    def awaits_reset(self, address: str, *, answers: bool) -> bool:
        """An Xid counts once a later checkup has failed to clear it. A hang alone does not count."""
        checkup = self.checkups.get(address)
        if checkup is None:
            return False
        times = [xid.at for xid in self._xids.values() if xid.address == address]
        is_judged = any(checkup.at >= at + xids.VERDICT_SECONDS for at in times)
        return is_judged or (answers and xids.complaint(checkup) is not None)

    def _take_event(self, event: Event) -> None:
        xid = Xid(
            address=event.address,
            code=event.code,
            at=time.monotonic(),
            gi=event.gi,
            ci=event.ci,
            energy=self._energy.get(event.address),
            binding=xids.binding(self._root, event.address),
        )
        self.add(xid)

    def _is_news(self, address: str, checkup: Checkup) -> bool:
        """Time and energy always move on, and the report must stay equal while nothing happens."""
        last = self.checkups.get(address)
        return (
            last is None
            or replace(checkup, at=last.at, energy=last.energy) != last
            or (checkup.energy is not None and checkup.energy < self._energy.get(address, 0))
            or any(
                x.address == address and last.at < x.at + xids.VERDICT_SECONDS for x in self._xids.values()
            )
        )
