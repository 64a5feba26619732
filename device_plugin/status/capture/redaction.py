"""Replaces what identifies a machine. Equal values stay equal and different ones different."""

import re
import sys
from collections.abc import Callable, Mapping

from device_plugin.host.archive import Entry, Link

_X = "[0-9a-fA-F]"
_IDENTIFIER = re.compile(
    rf"{_X}{{8}}(-{_X}{{4}}){{3}}-{_X}{{12}}"  # A UUID.
    rf"|(?<![0-9a-fA-F]){_X}{{2}}(:{_X}{{2}}){{5,19}}(?![0-9a-fA-F.])"  # A MAC or IPoIB address.
    rf"|{_X}{{4}}(:{_X}{{4}}){{3,7}}"  # An InfiniBand GUID or GID.
    rf"|(?<=enx|wlx|wwx){_X}{{12}}"  # A MAC in an interface's name.
    rf"|(?<=rocex){_X}{{16}}|(?<=ibx){_X}{{16}}"  # A GUID in an RDMA device's name.
)
# AMD derives a hive's ID from a serial number, and NVIDIA's PDI is one.
_SERIAL_NAME = r"(?:serial(?:[ _]?number)?|unique_id|hive_id|pdi)"
_SERIAL_FILE = re.compile(rf"{_SERIAL_NAME}\Z", re.IGNORECASE)
_SERIAL_FIELD = re.compile(rf'({_SERIAL_NAME}"?[: \t]+"?)([\w-]+)', re.IGNORECASE)


def redact(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    aliases = _Aliases()
    redacted: dict[str, Entry] = {}
    for name, entry in sorted(entries.items()):
        if isinstance(entry, Link):
            entry = Link(aliases.in_text(entry.target))
        elif entry:
            entry = aliases.in_file(name, entry.decode("latin-1")).encode("latin-1")
        redacted[aliases.in_text(name)] = entry
    return redacted


class _Aliases:
    """A value's alias is its number in order of appearance, which says nothing about it."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def in_text(self, text: str) -> str:
        return _IDENTIFIER.sub(lambda match: self._same_shape(match[0]), text)

    def in_file(self, name: str, text: str) -> str:
        if _SERIAL_FILE.search(name):
            return f"{self._serial(text.strip())}\n"
        if name.endswith("/net/route"):
            text = _each_line(text, self._ipv4_route)
        elif name.endswith(("/net/ipv6_route", "/net/if_inet6")):
            text = re.sub(rf"\b{_X}{{32}}\b", lambda match: self._same_shape(match[0]), text)
        return self.in_text(_SERIAL_FIELD.sub(lambda match: match[1] + self._serial(match[2]), text))

    def _number(self, value: str) -> int:
        return self._numbers.setdefault(value, len(self._numbers) + 1)

    def _serial(self, value: str) -> str:
        return str(self._number(value)) if value.strip("0") else value  # Zero means none.

    def _same_shape(self, value: str) -> str:
        digits = re.sub("[:-]", "", value).lower()
        if not digits.strip("0"):
            return value
        alias = iter(f"{self._number(digits):0{len(digits)}x}")
        return re.sub(_X, lambda _: next(alias), value)

    def _ipv4_route(self, fields: list[str]) -> list[str]:
        if len(fields) < 8 or not all(re.fullmatch(f"{_X}{{8}}", fields[column]) for column in (1, 2, 7)):
            return fields
        for column, mask in ((1, int(fields[7], 16)), (2, -1)):  # The destination, and the gateway.
            if int(fields[column], 16):
                address = bytes([10, *(self._number(fields[column]) % (1 << 16)).to_bytes(2, "little"), 1])
                fields[column] = f"{int.from_bytes(address, sys.byteorder) & mask:08X}"
        return fields


def _each_line(text: str, change: Callable[[list[str]], list[str]]) -> str:
    return "".join("\t".join(change(line.split())) + "\n" for line in text.splitlines())
