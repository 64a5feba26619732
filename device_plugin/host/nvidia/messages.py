"""What an NVML child tells the agent, one JSON object to a line."""

import msgspec

from device_plugin.model.nvidia import Card, Checkup


class Loaded(msgspec.Struct, frozen=True, tag=True):
    error: str | None = None


class Answer(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    address: str
    checkup: Checkup | None = None
    card: Card | None = None  # None: it was not read this time.
    refusal: str | None = None  # Why NVML will not speak of the card, which is no fault of the card's.


class Event(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    address: str
    code: int  # An Xid.
    gi: int | None = None
    ci: int | None = None


Message = Loaded | Answer | Event
