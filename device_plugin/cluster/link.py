"""One node's tie to the API server: its Node object, its pods, its events and its labels."""

import collections
import functools
import logging
import threading
from collections.abc import Collection, Mapping

from device_plugin.cluster import events
from device_plugin.cluster.client import NODES, PODS, ApiError, Client, Json, path
from device_plugin.cluster.pods import PodObject, read_pod
from device_plugin.cluster.watch import Backoff, Watch
from device_plugin.model.holds import Pod
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.node.snapshot import NodeObject

MAX_WAITING_EVENTS = 256  # In a long outage the oldest are dropped. The log has them all.
REFUSED_PAUSE = 60.0  # A missing right is not granted within seconds.

log = logging.getLogger(__name__)


class NodeLink:
    """No method waits for the API server."""

    def __init__(self, client: Client, node_name: str, node: Node) -> None:
        self.client = client
        self.node_name = node_name
        self._node = node
        self._events: collections.deque[Json] = collections.deque(maxlen=MAX_WAITING_EVENTS)
        self._labels: tuple[dict[str, str], tuple[str, ...]] = {}, ()
        self._patched: tuple[NodeObject, Json] | None = None
        self._backoff = Backoff()
        self._writer = Loop("api-writer", self._write, None)
        self._down: set[str] = set()
        self._down_lock = threading.Lock()
        self._pod_listeners: list[threading.Event] = []
        self._node_watch = Watch(
            client,
            NODES,
            {"fieldSelector": f"metadata.name={node_name}"},
            _read_node,
            self._node_changed,
            functools.partial(self.report, "list and watch nodes"),
        )
        self._pod_watch = Watch(
            client,
            PODS,
            {"fieldSelector": f"spec.nodeName={node_name}"},
            read_pod,
            self._pods_changed,
            functools.partial(self.report, "list and watch pods"),
        )

    def start(self) -> None:
        self._node_watch.start()
        self._pod_watch.start()
        self._writer.start()

    def stop(self) -> None:
        self._node_watch.stop()
        self._pod_watch.stop()
        self._writer.stop(patience=0.2)

    def pods(self) -> list[PodObject] | None:
        """Return None until they have been listed."""
        return self._pod_watch.values()

    def subscribe_to_pods(self, wake: threading.Event) -> None:
        self._pod_listeners.append(wake)

    def post_pod_event(self, pod: Pod, reason: str, message: str) -> None:
        uid = next((each.api_uid for each in self.pods() or () if each.pod.uid == pod.uid), pod.uid)
        self._post(events.about_pod(self.node_name, pod, uid, reason, message))

    def post_node_event(self, reason: str, message: str, *, warning: bool) -> None:
        self._post(events.about_node(self.node_name, reason, message, warning=warning))

    def set_labels(self, labels: Mapping[str, str], owned_prefixes: Collection[str]) -> None:
        """Keep these labels on the Node, and no other that starts with one of the prefixes."""
        wanted = dict(labels), tuple(owned_prefixes)
        if wanted != self._labels:
            self._labels = wanted
            self._writer.wake.set()

    def report(self, action: str, error: ApiError | None) -> None:
        """Turn the outcome of a request into a notice. An outage makes one for all of them."""
        refusal = None
        if error and error.status in (401, 403):
            refusal = (
                f"The API server does not let the agent {action} ({error}). "
                "Give its account the ClusterRole in manifests/, or correct --kubeconfig."
            )
        elif error and not error.is_outage:
            refusal = f"Cannot {action}: {error}."
        self._node.set_notice(action, refusal)
        with self._down_lock:
            if error and error.is_outage:
                if not self._down:
                    self._node.set_notice(
                        "api-server",
                        f"The API server does not answer ({error}). Devices are still served to the kubelet; "
                        "new claims wait.",
                    )
                self._down.add(action)
            elif action in self._down:
                self._down.remove(action)
                if not self._down:
                    self._node.set_notice("api-server", None)
                    log.info("The API server answers again.")

    def _node_changed(self) -> None:
        found = self._node_watch.values()
        if found:
            self._node.set_node_object(found[0])
            self._node.set_notice("node-name", None)
        else:
            # The addresses stay, as they keep the uplink from being offered.
            self._node.set_node_object(NodeObject(addresses=self._node.snapshot().node_object.addresses))
            self._node.set_notice(
                "node-name", f"The cluster has no Node named {self.node_name!r}. Correct --node-name."
            )
        self._writer.wake.set()

    def _pods_changed(self) -> None:
        self._node.set_pods(each.pod for each in self.pods() or ())
        for listener in self._pod_listeners:
            listener.set()

    def _post(self, event: Json) -> None:
        self._events.append(event)
        self._writer.wake.set()

    def _write(self) -> None:
        pause = None
        for action, write in (("patch nodes", self._write_labels), ("create events", self._write_events)):
            try:
                write()
            except ApiError as error:
                self.report(action, error)
                pause = self._backoff.next() if error.is_outage else pause or REFUSED_PAUSE
        if pause is None:
            self._backoff.reset()
        self._writer.period = pause

    def _write_labels(self) -> None:
        labels, prefixes = self._labels
        for seen in self._node_watch.values() or ():
            changes: Json = {name: None for name in seen.labels if name.startswith(prefixes)}
            changes = {
                name: value for name, value in (changes | labels).items() if seen.labels.get(name) != value
            }
            # The watch may not have shown the last patch yet.
            if changes and not (self._patched and self._patched[0] is seen and self._patched[1] == changes):
                self.client.patch(path(NODES, self.node_name), {"metadata": {"labels": changes}})
                self._patched = seen, changes
        self.report("patch nodes", None)

    def _write_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            try:
                self.client.create(
                    path("/api/v1/namespaces", event["metadata"]["namespace"], "events"), event
                )
                self.report("create events", None)
            except ApiError as error:
                if error.is_outage:
                    self._events.appendleft(event)
                # Not faults: an earlier try got through, or the pod's namespace is gone or going.
                if error.status not in (404, 409) and "being terminated" not in str(error):
                    raise


def _read_node(item: Json) -> NodeObject:
    addresses = item.get("status", {}).get("addresses", ())
    return NodeObject(
        uid=item["metadata"]["uid"],
        labels=item["metadata"].get("labels", {}),
        addresses=tuple(
            each["address"] for each in addresses if each["type"] in ("InternalIP", "ExternalIP")
        ),
    )
