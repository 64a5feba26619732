"""Keeps a small copy of some API objects up to date, through outages."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from device_plugin.cluster.client import ApiError, Client, Json

T = TypeVar("T")

WATCH_SECONDS = 120  # The server ends each watch after about this long, so a longer silence is a dead link.
SILENCE_MARGIN = 15.0  # For a server that is slow to end it.
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10.0  # Bounds both the load of many nodes on a sick server and the time to notice its return.
PAGE = 250  # Objects per reply, which bounds the memory that a list takes.

_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


class Backoff:
    """Pauses that grow, and that differ from node to node."""

    def __init__(self) -> None:
        self._pause = 0.0

    def next(self) -> float:
        self._pause = min(LONGEST_PAUSE, self._pause * 2 or FIRST_PAUSE)
        return self._pause * random.uniform(0.7, 1)

    def reset(self) -> None:
        self._pause = 0.0


class Watch(Generic[T]):
    """Lists and then watches a collection, and keeps only what `keep` makes of each object.

    `changed` is called when the kept values differ. `trouble` is called with each new kind of error, and with
    None once it is over. Both run on the watch's thread.
    """

    def __init__(
        self,
        client: Client,
        collection: str,
        selectors: Mapping[str, str],
        keep: Callable[[Json], T],
        changed: Callable[[], None],
        trouble: Callable[[ApiError | None], None],
        *,
        metadata_only: bool = False,
    ) -> None:
        self._client, self._collection, self._selectors = client, collection, dict(selectors)
        self._keep, self._changed, self._trouble = keep, changed, trouble
        self._metadata_only = metadata_only
        self._items: dict[str, T] | None = None
        self._version: str | None = None
        self._error: ApiError | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        name = f"watch-{self._collection.rpartition('/')[2]}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def stop(self) -> None:
        """Returns at once. The thread ends, with no further call back, when its read does."""
        self._stopped.set()

    def values(self) -> list[T] | None:
        """Return None until the first list is in. In an outage, return what was last seen."""
        with self._lock:
            return None if self._items is None else list(self._items.values())

    def remember(self, item: Json) -> None:
        """Take in the reply to a write of our own, so that it is not repeated while the watch lags."""
        written = item["metadata"]["resourceVersion"]
        with self._lock:
            seen = self._version
            if self._items is not None and seen and (len(written), written) > (len(seen), seen):
                self._items[item["metadata"]["uid"]] = self._keep(item)

    def forget(self, uid: str) -> None:
        with self._lock:
            if self._items is not None:
                self._items.pop(uid, None)

    def _run(self) -> None:
        backoff = Backoff()
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                if self._version is None:
                    self._list()
                self._follow()
            except ApiError as error:
                # Always list again, as a server that was restored from a backup has older versions.
                self._version = None
                if error.status != 410:  # Our version is too old, which is routine.
                    self._report(error)
            except Exception as error:
                self._version = None
                self._report(ApiError(None, f"its answer cannot be used: {error!r}"))
            if time.monotonic() - began > LONGEST_PAUSE:
                backoff.reset()
            self._stopped.wait(backoff.next())

    def _list(self) -> None:
        items: dict[str, T] = {}
        query = self._selectors | {"limit": str(PAGE)}
        while True:
            page = self._client.get(self._collection, query, self._accept("List"))
            items.update((item["metadata"]["uid"], self._keep(item)) for item in page.get("items") or ())
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        with self._lock:
            self._version = page["metadata"]["resourceVersion"]
            before, self._items = self._items, items
        if before != items and not self._stopped.is_set():
            self._changed()

    def _follow(self) -> None:
        seconds = max(1, round(WATCH_SECONDS * random.uniform(0.75, 1)))
        query = self._selectors | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version or "",
            "timeoutSeconds": str(seconds),
        }
        with self._client.stream(
            self._collection, query, self._accept(""), seconds + SILENCE_MARGIN
        ) as events:
            self._report(None)
            for event in events:
                if self._stopped.is_set():
                    return
                item = event["object"]
                if event["type"] == "ERROR":
                    raise ApiError(item.get("code"), item.get("message", "the watch failed"))
                if self._apply(event["type"], item):
                    self._changed()

    def _apply(self, change: str, item: Json) -> bool:
        assert self._items is not None
        with self._lock:
            self._version = item["metadata"]["resourceVersion"]
            if change == "BOOKMARK":
                return False
            uid = item["metadata"]["uid"]
            before = self._items.pop(uid, None)
            if change != "DELETED":
                self._items[uid] = self._keep(item)
            return before != self._items.get(uid)

    def _report(self, error: ApiError | None) -> None:
        before, self._error = self._error, error
        if _kind(before) != _kind(error) and not self._stopped.is_set():
            self._trouble(error)

    def _accept(self, suffix: str) -> str | None:
        return _METADATA.format(suffix) if self._metadata_only else None


def _kind(error: ApiError | None) -> object:
    return error and ("outage" if error.is_outage else error.status)
