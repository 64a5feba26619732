"""The CDI spec of each prepared claim. A spec also carries its claim, so that lost state can be rebuilt."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from device_plugin.host import cdi
from device_plugin.model.errors import Refusal
from device_plugin.model.grant import Grant, Variable
from device_plugin.model.holds import Claim
from device_plugin.model.paths import DRIVER

KIND = f"{DRIVER}/claim"

_FILE_PREFIX = f"{DRIVER}-claim_"
_RECORD = "DRA_NUMA_RECORD"
_UID = re.compile(r"[0-9A-Za-z]([-0-9A-Za-z]{0,126}[0-9A-Za-z])?")

log = logging.getLogger(__name__)


def check_uid(uid: str) -> None:
    """A UID becomes part of a file's name, so it must not lead out of the folder."""
    if not _UID.fullmatch(uid):
        raise Refusal(f"{uid[:80]!r} is not the UID of a claim")


def path_of(cdi_dir: Path, uid: str) -> Path:
    check_uid(uid)
    return cdi_dir / f"{_FILE_PREFIX}{uid}.json"


def on_disk(cdi_dir: Path) -> dict[str, Path]:
    """Return each spec's path, by the UID of its claim."""
    return {path.stem.removeprefix(_FILE_PREFIX): path for path in cdi_dir.glob(f"{_FILE_PREFIX}*.json")}


def device_id(uid: str, part: str) -> str:
    return f"{KIND}={uid}_{part}"


def render(claim: Claim, parts: Mapping[str, Grant], common: Grant) -> bytes:
    """CDI 0.5.0 has no annotations, so the claim rides in a device that no container is given."""
    record = Variable(_RECORD, msgspec.json.encode(claim, order="deterministic").decode())
    devices = {f"{claim.uid}_{part}": grant for part, grant in parts.items()}
    return cdi.render(KIND, devices | {claim.uid: Grant(variables=(record,))}, common)


def recover_claims(cdi_dir: Path) -> Iterator[Claim]:
    for uid, path in sorted(on_disk(cdi_dir).items()):
        try:
            devices = {device["name"]: device for device in msgspec.json.decode(path.read_bytes())["devices"]}
            record = devices[uid]["containerEdits"]["env"][0].removeprefix(f"{_RECORD}=")
            claim = msgspec.json.decode(record, type=Claim)
            if path_of(cdi_dir, claim.uid) != path:
                raise ValueError("it holds another claim")
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            Refusal,
        ) as error:
            log.error("Cannot recover a claim from %s: %r.", path, error)
        else:
            yield claim
