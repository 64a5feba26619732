"""Runs calls that a broken driver may hang, so that one of them never stalls the rest."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)

IN_TURN_SECONDS = 0.2  # Sound devices answer in microseconds, so one thread usually does them all.


class Guard(Generic[T]):
    """A hung call keeps its one thread, and is not made again until it returns."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._running: set[str] = set()

    def run(self, calls: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        """Return the results that came in time."""
        waiting = collections.deque(name for name in calls if name not in self._running)
        results: dict[str, T] = {}

        def work() -> None:
            while True:
                try:
                    name = waiting.popleft()
                except IndexError:
                    return
                self._running.add(name)
                try:
                    results[name] = calls[name]()
                except Exception:
                    log.exception("Reading %s failed.", name)
                self._running.discard(name)

        if waiting:
            workers = [_start(work)]
            workers[0].join(IN_TURN_SECONDS)
            workers += [_start(work) for _ in range(len(waiting))]
            deadline = time.monotonic() + self._patience
            for worker in workers:
                worker.join(max(0, deadline - time.monotonic()))
        return dict(results)


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="guard", daemon=True)
    thread.start()
    return thread
