"""Files that an Allocate answer relies on. They are written ahead, so that Allocate writes nothing."""

import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from device_plugin.host import cdi
from device_plugin.host.atomic import replace_file
from device_plugin.model.grant import Grant, Hook
from device_plugin.model.inventory import Offer
from device_plugin.model.paths import DRIVER, Paths

_HOOK_KIND = f"{DRIVER}/hook"


def hook_device(hook: Hook) -> str:
    """An Allocate answer has no field for a hook, so it names a CDI device that has one."""
    return f"{_HOOK_KIND}={_name(hook)}"


class Companions:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._offers: Sequence[Offer] = ()
        self._standby: Collection[str] = ()
        self._written: dict[Path, bytes] = {}

    def write(self, offers: Sequence[Offer], standby: Collection[str]) -> None:
        """Raise OSError if a file cannot be written; the next call tries again.

        The SR-IOV plugin writes files of the same names and removes them as it stops, so ours wait for that.
        """
        if offers is self._offers and standby == self._standby:
            return
        files = self._files([offer for offer in offers if offer.device.family not in standby])
        self._written = {path: data for path, data in self._written.items() if path in files}
        for path, data in files.items():
            if self._written.get(path) != data:
                replace_file(path, data, mode=0o644)
                self._written[path] = data
        self._offers, self._standby = offers, standby

    def _files(self, offers: Sequence[Offer]) -> dict[Path, bytes]:
        found = {}
        if hooks := {_name(hook): Grant(hooks=(hook,)) for offer in offers for hook in offer.grant.hooks}:
            found[self._paths.cdi_dir / f"{DRIVER}-hooks.json"] = cdi.render(_HOOK_KIND, hooks)
        for offer in offers:
            if offer.grant.device_info:
                info = msgspec.json.encode(
                    {"type": "pci", "version": "1.1.0", "pci": offer.grant.device_info}
                )
                for id in offer.ids:
                    name = f"{offer.resource}-{id}-device.json".replace("/", "-")
                    found[self._paths.device_info_dir / name] = info
        return found


def _name(hook: Hook) -> str:
    return f"{zlib.crc32(hook.path.encode()):08x}"
