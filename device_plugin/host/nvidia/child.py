"""The process that holds NVML open. Arguments: the library, the seconds between checkups, PCI addresses.

Each GPU has its own thread. A line on stdin asks for a fresh look at every card, and its end stops the child.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import pynvml as nvml

from device_plugin.host.nvidia import queries, xids
from device_plugin.host.nvidia.messages import Answer, Event, Loaded, Message
from device_plugin.model.nvidia import Card, Checkup

_EVENTS = nvml.nvmlEventTypeXidCriticalError | nvml.nvmlEventTypeDoubleBitEccError
_NO_INSTANCE = 0xFFFFFFFF
_BROKEN = (
    *queries.LOST,
    nvml.NVML_ERROR_UNKNOWN,
    nvml.NVML_ERROR_IRQ_ISSUE,
    nvml.NVML_ERROR_INSUFFICIENT_POWER,
)
_CHECKUPS_PER_CARD = 6  # Reading a card takes ten times the calls of a checkup, and it rarely changes.
_LONGEST_WAIT = 1.0  # Nothing interrupts a wait for events, so this is how long a request may lie.


class _Watch(threading.Thread):
    def __init__(self, address: str, interval: float, send: Callable[[Message], None]) -> None:
        super().__init__(daemon=True)
        self.asked = threading.Event()
        self._address = address
        self._interval = interval
        self._send = send
        self._events: Any = None
        self._card: Card | None = None
        self._checkups = 0
        self._answered = self._due = self._verdict_due = 0.0

    def run(self) -> None:
        while True:
            answer = self._answer()
            self._answered = time.monotonic()
            self._due = self._answered + self._interval
            if self._verdict_due > self._answered:
                self._due = min(self._due, self._verdict_due)
            self._send(answer)
            reachable = answer.checkup is not None and answer.checkup.error is None
            while (left := self._due - time.monotonic()) > 0 and not self.asked.is_set():
                if reachable and self._events:
                    self._wait_for_event(min(left, _LONGEST_WAIT))
                else:
                    self.asked.wait(left)

    def _answer(self) -> Answer:
        asked = self.asked.is_set()
        self.asked.clear()
        try:
            gpu = nvml.nvmlDeviceGetHandleByPciBusId(self._address.encode())
            self._events = self._events or queries.optional(_subscribe, gpu)
            card = queries.read_card(gpu) if asked or self._may_have_changed(gpu) else None
            self._card = card or self._card
            self._checkups += 1
            return Answer(address=self._address, card=card, checkup=queries.read_checkup(gpu))
        except nvml.NVMLError as error:
            if error.value not in _BROKEN:
                return Answer(address=self._address, refusal=str(error))
            checkup = Checkup(at=time.monotonic(), error=f"NVML cannot reach it: {error}")
            return Answer(address=self._address, checkup=checkup)

    def _may_have_changed(self, gpu: Any) -> bool:
        card = self._card
        if card is None or card.fabric_problem or card.links_down:
            return True
        return self._checkups % _CHECKUPS_PER_CARD == 0 or card.mig != queries.is_in_mig_mode(gpu)

    def _wait_for_event(self, seconds: float) -> None:
        try:
            event = nvml.nvmlEventSetWait_v2(self._events, int(seconds * 1000) + 1)
        except nvml.NVMLError as error:
            if error.value in queries.LOST:
                self._due = min(self._due, self._answered + _LONGEST_WAIT)
            if error.value != nvml.NVML_ERROR_TIMEOUT:
                time.sleep(_LONGEST_WAIT / 10)  # A wait that fails at once must not spin.
            return
        is_ecc = event.eventType == nvml.nvmlEventTypeDoubleBitEccError
        code = xids.DOUBLE_BIT_ECC if is_ecc else event.eventData
        if xids.is_fatal(code):
            gi, ci = (
                None if n == _NO_INSTANCE else n for n in (event.gpuInstanceId, event.computeInstanceId)
            )
            self._send(Event(address=self._address, code=code, gi=gi, ci=ci))
            self._verdict_due = time.monotonic() + xids.VERDICT_SECONDS * 1.1
            self._due = min(self._due, self._verdict_due)
        elif code == xids.NEW_RECOVERY_ACTION:
            self._due = 0


def _subscribe(gpu: Any) -> Any:
    wanted = nvml.nvmlDeviceGetSupportedEventTypes(gpu) & _EVENTS
    events = nvml.nvmlEventSetCreate()
    try:
        nvml.nvmlDeviceRegisterEvents(gpu, wanted, events)
    except nvml.NVMLError:
        nvml.nvmlEventSetFree(events)
        raise
    return events


def main(library: str, interval: str, *addresses: str) -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The library prints to stdout.
    lock = threading.Lock()

    def send(message: Message) -> None:
        with lock:
            output.write(msgspec.json.encode(message) + b"\n")
            output.flush()

    def load() -> None:
        try:
            nvml.nvmlLib = ctypes.CDLL(library)
            nvml.nvmlInit()
        except (OSError, nvml.NVMLError) as error:
            send(Loaded(str(error)))
            return
        send(Loaded())
        for watch in watches:
            watch.start()

    watches = [_Watch(address, float(interval), send) for address in addresses]
    # Loading may hang, and this thread must still see the agent go.
    threading.Thread(target=load, daemon=True).start()
    for _ in sys.stdin.buffer:
        for watch in watches:
            watch.asked.set()
    os._exit(0)  # A thread may be inside the library.


if __name__ == "__main__":
    main(*sys.argv[1:])
