"""Makes the ResourceSlices on the API server match a set of pools, with as few writes as it takes."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

from device_plugin.cluster.client import SLICES, ApiError, Client, Json, path
from device_plugin.cluster.watch import Watch
from device_plugin.dra import names
from device_plugin.model.paths import DRIVER

MAX_DEVICES = 128  # In one slice.

T = TypeVar("T")
Pools = dict[str, list[list[Json]]]  # By name: the devices of each of the pool's slices.


class CannotShare(Exception):
    """The API server drops allowMultipleAllocations, so a group of CPUs would go whole to one claim."""


class _Stored(msgspec.Struct, frozen=True):
    name: str
    uid: str
    version: str
    pool: str
    generation: int
    digest: bytes


class _Sent(msgspec.Struct, frozen=True):
    body: Json
    digest: bytes  # Of what the server made of it, which may spell a quantity differently or lack a field.
    dropped: frozenset[str] = frozenset()


def in_slices(devices: Sequence[T]) -> list[list[T]]:
    return [list(devices[start : start + MAX_DEVICES]) for start in range(0, len(devices), MAX_DEVICES)]


class Publisher:
    """Owns the driver's slices of one node, or with an empty node name those of no node."""

    def __init__(
        self,
        client: Client,
        node_name: str,
        changed: Callable[[], None],
        trouble: Callable[[ApiError | None], None],
    ) -> None:
        self._client = client
        selector = {"fieldSelector": f"spec.driver={DRIVER},spec.nodeName={node_name}"}
        self._watch = Watch(client, SLICES, selector, _stored, changed, trouble)
        self._sent: dict[str, _Sent] = {}  # By slice.
        self.start, self.stop = self._watch.start, self._watch.stop

    @property
    def dropped_fields(self) -> list[str]:
        return sorted({field for sent in self._sent.values() for field in sent.dropped})

    def publish(self, pools: Pools, reach: Mapping[str, Json], owner: Json | None) -> bool:
        """Return False if the slices are not listed yet. `reach` has each pool's nodeName or nodeSelector.

        One pool that the server refuses does not hold up the others; its error is raised at the end.
        """
        listed = self._watch.values()
        if listed is None:
            return False
        by_pool: dict[str, dict[str, _Stored]] = {}
        for each in listed:
            by_pool.setdefault(each.pool, {})[each.name] = each
        refusal = None
        for pool in [*pools, *(by_pool.keys() - pools.keys())]:
            slices = pools.get(pool, [])
            wanted = [_slice(pool, index, slices, reach[pool], owner) for index in range(len(slices))]
            try:
                self._publish_pool(wanted, by_pool.get(pool, {}))
            except ApiError as error:
                if error.is_outage:
                    raise
                refusal = refusal or error
        if refusal:
            raise refusal
        return True

    def _publish_pool(self, wanted: Sequence[Json], stored: Mapping[str, _Stored]) -> None:
        leftovers = stored.keys() - {body["metadata"]["name"] for body in wanted}
        stale = [body for body in wanted if not self._is_stored(body, stored.get(body["metadata"]["name"]))]
        generations = {each.generation for each in stored.values()}
        generation = max(generations, default=0)
        # One write is atomic, so it need not make the pool incomplete while every other slice is rewritten.
        is_one_write = len(stale) == 1 < len(wanted) and len(generations) == 1 and not leftovers
        if not is_one_write and (stale or leftovers or len(generations) > 1):
            stale, generation = list(wanted), generation + 1
        for body in stale:
            self._write(body, generation, stored.get(body["metadata"]["name"]))
        for name in leftovers:
            self._delete(stored[name])

    def _is_stored(self, body: Json, stored: _Stored | None) -> bool:
        if stored is None:
            return False
        sent = self._sent.get(stored.name)
        if sent and sent.body == body:  # Far quicker than a digest, as both hold the same device objects.
            return sent.digest == stored.digest
        if _digest(body) != stored.digest:
            return False
        self._sent[stored.name] = _Sent(body, stored.digest)
        return True

    def _write(self, body: Json, generation: int, stored: _Stored | None) -> None:
        name, shares = body["metadata"]["name"], _shares(body)
        item = body | {"spec": _at_generation(body["spec"], generation)}
        if shares and not stored and not _shares(self._client.create(SLICES, item, dry_run=True)):
            raise CannotShare
        if stored:
            metadata = body["metadata"] | {"uid": stored.uid, "resourceVersion": stored.version}
            reply = self._client.replace(path(SLICES, name), item | {"metadata": metadata})
        else:
            reply = self._client.create(SLICES, item)
        self._watch.remember(reply)
        if shares and not _shares(reply):  # Another API server than the one that was asked may have answered.
            self._delete(_stored(reply))
            raise CannotShare
        self._sent[name] = _Sent(body, _digest(reply), frozenset(_dropped(body["spec"], reply["spec"])))

    def _delete(self, stored: _Stored) -> None:
        self._client.delete(path(SLICES, stored.name))
        self._watch.forget(stored.uid)
        self._sent.pop(stored.name, None)


def _slice(pool: str, index: int, slices: Sequence[list[Json]], reach: Json, owner: Json | None) -> Json:
    spec = {"driver": DRIVER, "pool": {"name": pool, "resourceSliceCount": len(slices)}, **reach}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": names.slice_name(pool, index), "ownerReferences": [owner] if owner else []},
        "spec": spec | ({"devices": slices[index]} if slices[index] else {}),
    }


def _stored(item: Json) -> _Stored:
    metadata, pool = item["metadata"], item["spec"]["pool"]
    identity = metadata["name"], metadata["uid"], metadata["resourceVersion"]
    return _Stored(*identity, pool["name"], pool.get("generation", 0), _digest(item))


def _at_generation(spec: Json, generation: int) -> Json:
    return spec | {"pool": spec["pool"] | {"generation": generation}}


def _digest(item: Json) -> bytes:
    """Of all that matters in a slice, except its generation."""
    spec = _at_generation(item["spec"], 0)
    owners = [owner["uid"] for owner in item["metadata"].get("ownerReferences") or ()]
    return hashlib.sha256(msgspec.json.encode([spec, owners], order="sorted")).digest()


def _shares(item: Json) -> bool:
    return any(device.get("allowMultipleAllocations") for device in item["spec"].get("devices") or ())


def _dropped(sent: object, kept: object) -> Iterator[str]:
    """Yield the fields that a reply lacks. With its feature gate off, a field is dropped with no error."""
    if isinstance(sent, dict) and isinstance(kept, dict):
        for name, value in sent.items():
            yield from _dropped(value, kept[name]) if name in kept else [name]
    elif isinstance(sent, list) and isinstance(kept, list):
        for pair in zip(sent, kept, strict=False):
            yield from _dropped(*pair)
