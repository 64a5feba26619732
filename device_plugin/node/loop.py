"""A thread that repeats one step, on a timer and whenever it is woken."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)


class Loop:
    """The step looks at how things are, never at what happened, so wake-ups may be merged or spurious."""

    def __init__(self, name: str, step: Callable[[], None], period: float | None) -> None:
        self.wake = threading.Event()
        self.period = period
        self.last_step = time.monotonic()
        self._step = step
        self._stopping = False
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, patience: float = 2.0) -> None:
        """A step that hangs past `patience` is abandoned, so that SIGTERM always ends the agent."""
        self._stopping = True
        self.wake.set()
        if self._thread.is_alive():
            self._thread.join(patience)

    def _run(self) -> None:
        while not self._stopping:
            self.wake.clear()
            try:
                self._step()
                self.last_step, self._failure = time.monotonic(), None
            except Exception as error:
                if repr(error) != self._failure:
                    log.exception("The %s loop failed, and will try again.", self._thread.name)
                self._failure = repr(error)
            if not self._stopping:
                self.wake.wait(self.period)
