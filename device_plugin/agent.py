"""Wires the parts together. The device-plugin path starts first, and waits for none of the others."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import grpc
import msgspec

from device_plugin import __version__
from device_plugin.host.kubelet import default_node_name, is_in_pod
from device_plugin.kubelet.face import KubeletFace
from device_plugin.model.errors import UserError
from device_plugin.model.paths import Paths
from device_plugin.node.config_file import ConfigFile
from device_plugin.node.node import Node
from device_plugin.node.scanner import Scanner
from device_plugin.node.state import State, StateFile, for_this_boot

if TYPE_CHECKING:
    from device_plugin.cluster.client import Client

log = logging.getLogger(__name__)

FIRST_LIST_SECONDS = 0.5  # How long the other faces hold back their imports for it.


class Options(msgspec.Struct, frozen=True, kw_only=True):
    paths: Paths
    config_file: Path | None = None
    node_name: str | None = None
    kubeconfig: Path | None = None
    in_cluster: bool = False  # Use the pod's service account where no kubeconfig is given.
    simulate: str | None = None
    http_address: str | None = None
    label_node: bool = False


class Part(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None: ...


def run(options: Options, stop: threading.Event) -> None:
    """Serve until `stop` is set."""
    config = ConfigFile(options.config_file)
    with contextlib.closing(StateFile(options.paths.state_dir)) as file, contextlib.ExitStack() as running:
        if not file.lock(stop):
            return
        log.info("numa-device-plugin %s is starting.", __version__)
        paths = _simulated(options.paths, options.simulate) if options.simulate else options.paths
        saved = for_this_boot(file.load() or _recovered(paths), paths)
        node = Node(paths, config.current, file, saved)
        if _has_api_server(options):
            node.expect_pods()
        for part in _parts(options, node, Scanner(node, config, saved, simulated=bool(options.simulate))):
            part.start()
            running.callback(part.stop)
        stop.wait()
        log.info("Stopping. Running pods keep their devices.")


def _parts(options: Options, node: Node, scanner: Scanner) -> Iterator[Part]:
    """Yield each part once those before it have started."""
    yield scanner
    interceptors: list[grpc.ServerInterceptor] = []
    kubelet = KubeletFace(node, scanner.scan_now, interceptors)
    if options.http_address:
        from device_plugin.metrics import Metrics

        metrics = Metrics(node, options.http_address, alive=scanner.is_alive, ready=kubelet.is_ready)
        interceptors.append(metrics.interceptor)
        yield metrics
    yield kubelet
    kubelet.settled.wait(FIRST_LIST_SECONDS)

    from device_plugin.nri.face import NriFace
    from device_plugin.status.server import StatusServer

    yield StatusServer(node)
    client = _connect(options, node)
    if client is None:
        yield NriFace(node, post_event=None)
        return

    from device_plugin.cluster.link import NodeLink
    from device_plugin.dra.face import DraFace
    from device_plugin.status.announcer import Announcer

    link = NodeLink(client, options.node_name or default_node_name(), node)
    yield link
    yield NriFace(node, post_event=link.post_pod_event)
    yield DraFace(node, link, interceptors)
    yield Announcer(node, link, label_node=options.label_node)


def _has_api_server(options: Options) -> bool:
    return bool(options.kubeconfig or (options.in_cluster and is_in_pod()))


def _connect(options: Options, node: Node) -> "Client | None":
    if _has_api_server(options):
        from device_plugin.cluster.client import connect

        try:
            return connect(options.kubeconfig)
        except UserError as error:
            if options.kubeconfig:
                raise
            node.expect_pods(False)
            node.set_notice("cluster", f"Serving the device-plugin API alone: {error}")
    if node.snapshot().config.api == "dra":
        node.set_notice("dra", "api: dra needs the API server. Pass --kubeconfig, or use api: auto.")
    return None


def _simulated(paths: Paths, host: str) -> Paths:
    from device_plugin.simulate.hosts import write_host

    root = paths.simulated_root
    try:
        write_host(host, root, real_cpus=True)
    except OSError as error:
        raise UserError(
            f"cannot write the made-up host to {root}: {error.strerror}. Free that disk."
        ) from error
    log.info("Simulating the host %r in %s.", host, root)
    return msgspec.structs.replace(paths, host_root=root)


def _recovered(paths: Paths) -> State:
    from device_plugin.dra.specs import recover_claims

    return State(claims=tuple(recover_claims(paths.cdi_dir)))
