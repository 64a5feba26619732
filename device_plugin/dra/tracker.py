"""Follows the claims of this node's pods, for what the kubelet does not tell."""

import logging
import time

import msgspec

from device_plugin.cluster.client import ApiError
from device_plugin.cluster.link import NodeLink
from device_plugin.cluster.watch import Backoff
from device_plugin.dra import allocation as allocations
from device_plugin.dra.allocation import Allocation
from device_plugin.dra.preparer import Preparer
from device_plugin.host import kubelet
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Claim
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot

PERIOD = 2.0  # Only while something is unsettled: nothing tells when a pod's folder goes.
LONGEST_RECHECK = 120.0  # For a claim that is not as it should be, which may last for days.

Name = tuple[str, str]  # Namespace and name.

log = logging.getLogger(__name__)


class _Seen(msgspec.Struct, frozen=True):
    users: frozenset[str]  # The pods that it was read for.
    allocation: Allocation | None
    at: float
    recheck: float


class Tracker:
    """A bound pod's claims stay allocated, so each is read once, and again for each further pod."""

    def __init__(self, node: Node, link: NodeLink, preparer: Preparer) -> None:
        self.expects_claims = False
        self._node, self._link, self._preparer = node, link, preparer
        self._seen: dict[Name, _Seen] = {}
        self._backoff = Backoff()
        self._not_before = 0.0
        self._loop = Loop("dra-claims", self._step, None)

    def start(self) -> None:
        self._link.subscribe_to_pods(self._loop.wake)
        self._node.subscribe(self._loop.wake)
        self._loop.start()

    def stop(self) -> None:
        self._node.unsubscribe(self._loop.wake)
        self._loop.stop(patience=0.2)

    def _step(self) -> None:
        pods = self._link.pods()
        if pods is None:
            return
        self._loop.period = None
        users: dict[Name, frozenset[str]] = {}
        for each in (each for each in pods if not each.pod.finished):
            for name in ((each.pod.namespace, claim) for claim in each.claim_names):
                users[name] = users.get(name, frozenset()) | {each.api_uid}
        deserted = self._deserted(users)
        wanted = (
            dict.fromkeys(((claim.namespace, claim.name) for claim in deserted), frozenset[str]()) | users
        )
        self._seen = {name: seen for name, seen in self._seen.items() if name in wanted}
        self._read(wanted)
        self._expect(users)
        for claim in deserted:
            try:
                self._settle(claim, users.get((claim.namespace, claim.name), frozenset()))
            except Refusal as error:
                log.debug("Cannot settle %s: %s.", claim, error)  # The state file's notice tells of it.

    def _deserted(self, users: dict[Name, frozenset[str]]) -> list[Claim]:
        """Return the prepared claims whose pods have all left the node."""
        claims = self._node.snapshot().claims.values()
        suspects = [
            claim
            for claim in claims
            if users.get((claim.namespace, claim.name), frozenset()).isdisjoint(claim.pods)
        ]
        if not suspects:
            return []
        self._loop.period = PERIOD
        return [claim for claim in suspects if self._has_no_pod(claim)]

    def _has_no_pod(self, claim: Claim) -> bool:
        """Absence from the API server proves nothing, as a pod can be deleted by force."""
        folders, pods = kubelet.pod_folders(self._node.paths), self._node.snapshot().pods
        return folders is not None and all(
            uid not in folders or (uid in pods and pods[uid].finished) for uid in claim.pods
        )

    def _read(self, wanted: dict[Name, frozenset[str]]) -> None:
        """Fetch each claim that is not yet known to be reserved for all its users, less and less often."""
        for name, users in wanted.items():
            seen = self._seen.get(name)
            if seen and seen.users != users:
                seen = None
            if seen and users and seen.allocation and users <= set(seen.allocation.pods):
                continue
            self._loop.period = PERIOD
            if time.monotonic() < max(self._not_before, seen.at + seen.recheck if seen else 0):
                continue
            try:
                found = allocations.fetch(self._link.client, *name)
            except Refusal:
                found = None
            except ApiError as error:
                self._link.report("get resourceclaims", error)
                self._not_before = time.monotonic() + self._backoff.next()
                return
            self._link.report("get resourceclaims", None)
            self._backoff.reset()
            recheck = min(LONGEST_RECHECK, seen.recheck * 2) if seen else PERIOD
            self._seen[name] = _Seen(users, found, time.monotonic(), recheck)
        if not wanted:
            self._link.report("get resourceclaims", None)

    def _expect(self, users: dict[Name, frozenset[str]]) -> None:
        """Tell the ledger of the claims that are allocated to this node's pods."""
        snapshot, expected = self._node.snapshot(), []
        for name, seen in self._seen.items():
            found = seen.allocation
            if found and found.results and not users.get(name, frozenset()).isdisjoint(found.pods):
                try:
                    expected.append(allocations.to_claim(found, snapshot, self._link.node_name))
                    self._follow_pods(found, snapshot)
                except Refusal:
                    continue  # Its prepare gives the reason.
        self.expects_claims = bool(expected)
        self._node.set_expected_claims(expected)

    def _follow_pods(self, found: Allocation, snapshot: Snapshot) -> None:
        """Add further pods to a prepared claim. One that serves a single pod passes on when that has gone."""
        claim = snapshot.claims.get(found.uid)
        if claim is None:
            return
        new = [uid for uid in found.pods if uid in snapshot.pods and uid not in claim.pods]
        if not new:
            return
        if not (claim.cpus or claim.nic_moves):
            # A pod that was deleted by force has left reservedFor, and may still run.
            folders = kubelet.pod_folders(self._node.paths) or frozenset()
            kept = [uid for uid in claim.pods if uid in found.pods or uid in folders]
            self._preparer.set_pods(claim.uid, (*kept, *new))
        elif self._has_no_pod(claim):
            self._preparer.set_pods(claim.uid, (new[0],))

    def _settle(self, claim: Claim, users: frozenset[str]) -> None:
        """Free a claim that the kubelet will never unprepare, as after it lost its own checkpoint."""
        seen = self._seen.get((claim.namespace, claim.name))
        if seen is None or seen.users != users:
            return
        found = seen.allocation
        if found is None or found.uid != claim.uid or not found.is_allocated:
            self._preparer.unprepare_if_unchanged(claim)
