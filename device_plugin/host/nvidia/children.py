"""Runs the NVML children. One serves every GPU; after a hang or repeated crashes each GPU has its own."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from device_plugin.host.nvidia.messages import Answer, Event, Loaded, Message
from device_plugin.model.nvidia import Checkup

CHECKUP_SECONDS = 5.0  # Events come at once; this finds what has none, such as a change of MIG mode.
SILENCE_SECONDS = 15.0  # Two checkups missed in a row.
START_SECONDS = 60.0  # With no persistence daemon the driver sets the cards up one by one, seconds each.
RETRY_SECONDS = 10.0  # Leaves room for a reset between looks, and finds a well card within 30 s.
STEADY_SECONDS = 60.0  # A child that has lived this long is trusted again.

_DECODER = msgspec.json.Decoder(Message)


class _Child:
    """The process for some GPUs, across its restarts."""

    def __init__(self, addresses: tuple[str, ...]) -> None:
        self.addresses = addresses
        self.process: subprocess.Popen[bytes] | None = None
        self.killed: subprocess.Popen[bytes] | None = None
        self.started = self.next_start = 0.0
        self.loaded = False
        self.crashes = 0
        self.heard: dict[str, float] = {}
        self._unfinished = b""

    def start(self, library: Path) -> None:
        self.started, self.loaded, self.heard, self._unfinished = time.monotonic(), False, {}, b""
        module = f"{__package__}.child"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, library, str(CHECKUP_SECONDS), *self.addresses],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the agent.
        )
        assert self.process.stdin
        os.set_blocking(self.process.stdin.fileno(), False)

    def stop(self, pause: float = 0) -> None:
        """Never waits: a process that is stuck in the driver outlives SIGKILL."""
        self.next_start = time.monotonic() + pause
        if process := self.process:
            assert process.stdin
            assert process.stdout
            process.kill()
            process.stdin.close()
            process.stdout.close()
            self.process, self.killed = None, process

    def fileno(self) -> int | None:
        return self.process.stdout.fileno() if self.process and self.process.stdout else None

    def read(self, descriptor: int) -> list[Message] | None:
        """Return None once the process has gone."""
        data = os.read(descriptor, 1 << 16)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [_DECODER.decode(line) for line in lines] if data else None

    def silent(self, now: float) -> list[str]:
        return [
            a
            for a in self.addresses
            if now > (self.heard[a] + SILENCE_SECONDS if a in self.heard else self.started + START_SECONDS)
        ]


class Children:
    """For one thread's use."""

    def __init__(self, on_message: Callable[[Answer | Event], None]) -> None:
        self.load_error: str | None = None
        self.unresponsive: set[str] = set()  # NVML hangs or crashes on these.
        self._on_message = on_message
        self._library: Path | None = None
        self._children: list[_Child] = []
        self._killed: list[subprocess.Popen[bytes]] = []

    def serve(self, library: Path | None, addresses: Iterable[str]) -> None:
        """End what runs, and start afresh at the next `tend`."""
        addresses = tuple(addresses)
        self._library, self.load_error, self.unresponsive = library, None, set()
        self._regroup([addresses] if library and addresses else [])

    def tend(self, *, let_go: bool) -> None:
        """With `let_go`, a child lives only for one look at its cards, every so often."""
        now = time.monotonic()
        self._killed = [process for process in self._killed if process.poll() is None]
        for child in self._children:
            if child.killed and child.killed.poll() is not None:
                child.killed = None
            if child.process is None:
                if now >= child.next_start and child.killed is None:
                    self._start(child)
            elif let_go and len(child.heard) == len(child.addresses):
                child.stop(RETRY_SECONDS)
            elif silent := child.silent(now):
                # If no card answers any more, a lock inside the library may have silenced sound ones too.
                others_answer = any(now - at < 1.5 * CHECKUP_SECONDS for at in child.heard.values())
                self._give_up(child, "hangs", silent if others_answer else ())
                return
        steady = all(child.process and now - child.started > STEADY_SECONDS for child in self._children)
        if len(self._children) > 1 and steady and not self.unresponsive:
            self._regroup([tuple(child.addresses[0] for child in self._children)])

    def ask_again(self) -> None:
        for child in self._children:
            if child.process and child.process.stdin:
                with contextlib.suppress(OSError):  # Its end shows on its stdout.
                    child.process.stdin.write(b"\n")

    def descriptors(self) -> list[int]:
        return [number for child in self._children if (number := child.fileno()) is not None]

    def read(self, descriptor: int) -> None:
        child = next((child for child in self._children if child.fileno() == descriptor), None)
        if child is None:
            return
        messages = child.read(descriptor)
        if messages is None:
            child.crashes = child.crashes + 1 if time.monotonic() - child.started < STEADY_SECONDS else 1
            child.stop()
            if child.crashes > 1:  # Once may be the out-of-memory killer.
                self._give_up(child, "crashes")
        for message in messages or ():
            if isinstance(message, Loaded):
                child.loaded, self.load_error = True, message.error
                if message.error:
                    child.stop(RETRY_SECONDS)
                continue
            child.heard[message.address] = time.monotonic()
            self.unresponsive.discard(message.address)
            self._on_message(message)

    def close(self) -> None:
        self._regroup([])
        deadline = time.monotonic() + 1  # A killed process is gone by then, unless the driver has it stuck.
        for process in self._killed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())

    def _start(self, child: _Child) -> None:
        assert self._library
        try:
            child.start(self._library)
        except OSError as error:
            self.load_error = f"its process cannot start: {error}"
            child.stop(RETRY_SECONDS)

    def _give_up(self, child: _Child, verb: str, culprits: Iterable[str] = ()) -> None:
        child.stop(RETRY_SECONDS)
        if not child.loaded:
            self.load_error = f"it {verb} as it starts"
            return
        if len(child.addresses) > 1:
            self._regroup([(address,) for address in child.addresses])
        for address in culprits if len(child.addresses) > 1 else child.addresses:
            self.unresponsive.add(address)
            checkup = Checkup(at=time.monotonic(), error=f"NVML {verb} when it is asked about the card")
            self._on_message(Answer(address=address, checkup=checkup))

    def _regroup(self, groups: list[tuple[str, ...]]) -> None:
        for child in self._children:
            child.stop()
            self._killed += [child.killed] if child.killed else []
        self._children = [_Child(addresses) for addresses in groups]
