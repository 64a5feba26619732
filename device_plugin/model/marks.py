"""The variable by which the NRI face learns which requests of which claims a container has."""

import hashlib
from collections.abc import Iterable

from device_plugin.model.grant import Variable

_PREFIX = "DRA_NUMA_CLAIM_"


def mark(claim_uid: str, request: str) -> Variable:
    """Each request has a name of its own, because the runtime keeps only the last value of a name."""
    value = f"{claim_uid}/{request}"
    return Variable(_PREFIX + hashlib.sha256(value.encode()).hexdigest()[:16].upper(), value)


def marked(env: Iterable[str]) -> list[tuple[str, str]]:
    """Return (claim UID, request) for each mark among `NAME=value` entries.

    A pod can set any variable, so check each against the ledger.
    """
    values = (entry.partition("=")[2] for entry in env if entry.startswith(_PREFIX))
    parts = (value.partition("/") for value in values)
    return list(dict.fromkeys((uid, request) for uid, _, request in parts if uid and request))
