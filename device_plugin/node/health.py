"""Turns single readings into verdicts: a fault counts at once, and a recovery has to last."""

from collections.abc import Mapping

import msgspec

from device_plugin.model.device import Reading

RECOVERY_SECONDS = 3  # Doubles with each relapse, which damps a flapping device.
MAX_RECOVERY_SECONDS = 24  # With the polling period, still under the promised 30 s.
RELAPSE_SECONDS = 600  # A fault after this long in good health starts afresh.


class _Case(msgspec.Struct):
    fault: str | None = None  # The standing verdict.
    bad_since: float | None = None
    well_since: float | None = None
    recovery: float = RECOVERY_SECONDS / 2


class Verdicts:
    def __init__(self) -> None:
        self._cases: dict[str, _Case] = {}

    def judge(self, readings: Mapping[str, Reading], now: float) -> dict[str, str]:
        """Take a reading of every device, and return the faults by device key."""
        self._cases = {key: case for key, case in self._cases.items() if key in readings}
        for key, reading in readings.items():
            if reading.fault:
                _worsen(self._cases.setdefault(key, _Case()), reading, now)
            elif case := self._cases.get(key):
                case.bad_since = None
                if case.well_since is None:
                    case.well_since = now
                if now - case.well_since >= case.recovery:
                    case.fault = None
                if now - case.well_since >= RELAPSE_SECONDS:
                    del self._cases[key]
        return {key: case.fault for key, case in self._cases.items() if case.fault}


def _worsen(case: _Case, reading: Reading, now: float) -> None:
    if case.bad_since is None:
        case.bad_since = now
    if case.fault or now - case.bad_since >= reading.grace:
        if case.fault is None or case.well_since is not None:
            case.recovery = min(2 * case.recovery, MAX_RECOVERY_SECONDS)
        case.fault, case.well_since = reading.fault, None
