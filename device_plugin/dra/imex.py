"""The cluster-wide controller: one pool of IMEX channels for each NVLink domain."""

import functools
import logging
from collections.abc import Iterable

from device_plugin.cluster.client import NODES, ApiError, Client, Json, path
from device_plugin.cluster.watch import Backoff, Watch
from device_plugin.dra import attributes, names
from device_plugin.dra.publisher import MAX_DEVICES, Pools, Publisher
from device_plugin.model.nvidia import DOMAIN_LABELS as LABELS
from device_plugin.node.loop import Loop

CHANNELS = MAX_DEVICES  # A job takes one, and the largest domain has fewer nodes. So a pool is one slice.

_CLUSTER_ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"

Domain = tuple[str, ...]  # The values of the two labels.

log = logging.getLogger(__name__)


def domain_of(node: Json) -> Domain:
    labels = node["metadata"].get("labels") or {}
    return tuple(labels.get(name, "") for name in LABELS)


def pools_for(domains: Iterable[Domain]) -> tuple[Pools, dict[str, Json]]:
    """Return the pools, and the node selector of each."""
    reach = {}
    for domain in filter(all, set(domains)):
        terms = [
            {"key": name, "operator": "In", "values": [value]}
            for name, value in zip(LABELS, domain, strict=True)
        ]
        reach[names.domain_pool(*domain)] = {
            "nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": terms}]}
        }
    return {pool: [_channels()] for pool in reach}, reach


@functools.cache
def _channels() -> list[Json]:
    return [
        {
            "name": names.channel_name(number),
            "attributes": attributes.typed(
                {
                    "type": "imex-channel",
                    "family": "nvidia",
                    "partition": False,
                    "channel": number,
                    "gpu.nvidia.com/type": "imex-channel",
                    "gpu.nvidia.com/channel": number,
                }
            ),
        }
        for number in range(CHANNELS)
    ]


class Controller:
    """Run one in a cluster. `owner` names a ClusterRole, with which the slices are then deleted."""

    def __init__(self, client: Client, owner: str | None) -> None:
        self._client, self._owner = client, owner
        self._loop = Loop("imex", self._step, None)
        self._backoff = Backoff()
        self._problems: dict[str, str] = {}
        self._published: set[str] | None = None
        self._nodes = Watch(
            client,
            NODES,
            {"labelSelector": ",".join(LABELS)},
            domain_of,
            self._loop.wake.set,
            functools.partial(self._report, "list and watch nodes"),
            metadata_only=True,
        )
        trouble = functools.partial(self._report, "list and watch resourceslices")
        self._publisher = Publisher(client, "", self._loop.wake.set, trouble)

    def start(self) -> None:
        self._nodes.start()
        self._publisher.start()
        self._loop.start()

    def stop(self) -> None:
        """The slices stay, so that claims are still scheduled during an upgrade."""
        self._nodes.stop()
        self._publisher.stop()
        self._loop.stop(patience=0.2)

    def _step(self) -> None:
        domains = self._nodes.values()
        if domains is None:  # Never take "not listed yet" for "no nodes".
            return
        pools, reach = pools_for(domains)
        action = f"get the ClusterRole {self._owner}"
        try:
            owner = self._owner_reference()
            self._report(action, None)
            action = "write resourceslices"
            if self._publisher.publish(pools, reach, owner) and pools.keys() != self._published:
                self._published = set(pools)
                log.info("NVLink domains with a pool of IMEX channels: %d.", len(pools))
            self._report(action, None)
            self._backoff.reset()
            self._loop.period = None
        except ApiError as error:
            if error.status != 409:  # The watch is behind, and about to catch up.
                self._report(action, error)
            self._loop.period = self._backoff.next()

    def _owner_reference(self) -> Json | None:
        """Read anew each time: with a reinstalled role's old UID, every new slice would be collected."""
        if self._owner is None:
            return None
        uid = self._client.get(path(_CLUSTER_ROLES, self._owner))["metadata"]["uid"]
        return {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "name": self._owner,
            "uid": uid,
        }

    def _report(self, action: str, error: ApiError | None) -> None:
        """Log each problem once, and an outage once for all requests."""
        if error is None:
            if self._problems.pop(action, None) and not self._problems:
                log.info("The API server serves the controller again.")
            return
        if error.is_outage:
            fix = "The API server does not answer; trying again."
        elif error.status == 404 and "resourceslices" in action:
            fix = "IMEX needs resource.k8s.io/v1, from Kubernetes 1.34."
        elif error.status == 404:
            fix = "Correct --owner."
        else:
            fix = "Give its account the ClusterRole in manifests/imex.yaml."
        if fix not in list(self._problems.values()):
            log.error("Cannot %s: %s. %s", action, error, fix)
        self._problems[action] = fix
