"""The runtime's pods and containers, and what Kubernetes meant by their settings."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import msgspec

from device_plugin.model.cpus import format_list
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Claim, Pod
from device_plugin.node.snapshot import Snapshot

SHARES_PER_CPU = 1024
MAX_SHARES = 262144  # The kubelet gives no more, however many CPUs are requested.

# Other classes have a level between: /kubepods/burstable/pod<UID>, kubepods-burstable-pod<UID>.slice.
_GUARANTEED = re.compile(r"(^|[/-])kubepods(/pod[^/]+|-pod[^/-]+\.slice)/?\Z")

PostEvent = Callable[[Pod, str, str], None]  # The pod, a reason and a message. It never blocks.


class Sandbox(msgspec.Struct, frozen=True, kw_only=True):
    """One life of a pod. A pod whose sandbox dies gets another."""

    id: str
    pod: Pod
    guaranteed: bool = False
    shares: int = 0  # Of the whole pod: its app containers' sum, or its largest init container's.
    netns: str | None = None  # None on the host's network, and from some runtimes once it has stopped.


@dataclasses.dataclass(kw_only=True, slots=True)
class Container:
    """A container that has not stopped, and what the runtime has been told about it."""

    id: str
    sandbox: Sandbox
    name: str
    marks: tuple[tuple[str, str], ...]  # The claims and requests that its variables name. Not to be trusted.
    shares: int
    whole_cpus: int  # 0 unless it qualifies for exclusive CPUs.
    cpus: str | None  # Empty: all. None: unknown, so it must be sent again.
    mems: str
    started: bool
    bound: bool = False  # We set its memory nodes.
    exclusive: bool = False  # It has been put on CPUs of its own.
    refused: bool = False  # Its pod has been told that no CPUs were left.
    updated_early: bool = False  # The runtime loses an update that comes while a container starts.
    carried: tuple["Container", ...] = ()  # Those whose updates rode on the reply to its creation.

    @property
    def key(self) -> tuple[str, str]:
        """The same across its restarts."""
        return self.sandbox.pod.uid, self.name


@dataclasses.dataclass
class Workloads:
    """What is alive, by ID. It is empty and not `known` while NRI is not connected."""

    known: bool = False
    sandboxes: dict[str, Sandbox] = dataclasses.field(default_factory=dict)
    containers: dict[str, Container] = dataclasses.field(default_factory=dict)


def is_guaranteed(cgroup_parent: str) -> bool:
    return bool(_GUARANTEED.search(cgroup_parent))


def whole_cpus(shares: int, quota: int, period: int) -> int:
    """Return a Guaranteed container's CPUs, or 0 for a fraction. The kubelet may have the quota off."""
    if quota > 0 and period > 0:
        count, rest = divmod(quota, period)
        # A limit that was set on the whole pod shows as each container's quota.
        return count if not rest and shares in (0, min(count * SHARES_PER_CPU, MAX_SHARES)) else 0
    count, rest = divmod(shares, SHARES_PER_CPU)
    return 0 if rest else count


def _is_claim_of(claim: Claim, pod: Pod, snapshot: Snapshot) -> bool:
    """A second pod on a claim brings no second prepare, so the API server's word counts too."""
    if pod.uid in claim.pods:
        return True
    known = snapshot.pods.get(pod.uid)
    if known and known.namespace == claim.namespace and any(claim.name in n for n in known.claims.values()):
        return True
    return any(h.claim and h.claim.uid == claim.uid and pod.uid in h.pod_uids for h in snapshot.holds)


def requests_of(container: Container, snapshot: Snapshot) -> Iterator[tuple[Claim, str]]:
    """Any pod can set a claim's variable, so the ledger decides."""
    for uid, request in container.marks:
        claim = snapshot.claims.get(uid)
        if claim and _is_claim_of(claim, container.sandbox.pod, snapshot):
            yield claim, request


def claimed_cpus(container: Container, snapshot: Snapshot) -> frozenset[int]:
    """They go only to the pod that the claim was prepared for."""
    cpus: frozenset[int] = frozenset()
    for uid, request in container.marks:
        claim = snapshot.claims.get(uid)
        if claim and container.sandbox.pod.uid in claim.pods:
            cpus |= claim.cpus.get(request, frozenset())
    return cpus


def check_claims(container: Container, snapshot: Snapshot) -> None:
    """Raise Refusal rather than let a container start with less than it claimed."""
    for claim, request in requests_of(container, snapshot):
        if (request in claim.cpus or claim.nic_moves) and container.sandbox.pod.uid not in claim.pods:
            raise Refusal(
                f"{claim} serves another pod, and its CPUs or NICs cannot be shared. "
                "Give each pod its own, from a ResourceClaimTemplate"
            )
    if offline := claimed_cpus(container, snapshot) - snapshot.cpus.online:
        raise Refusal(f"the claim's CPUs {format_list(offline)} are offline. Recreate the pod")
