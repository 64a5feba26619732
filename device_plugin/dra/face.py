"""Serves DRA beside the device-plugin API, where the cluster has it and the config allows it."""

import logging
from collections.abc import Sequence

import grpc

from device_plugin.cluster.link import NodeLink
from device_plugin.dra.offering import Offering
from device_plugin.dra.preparer import Preparer
from device_plugin.dra.service import DraService, Endpoints
from device_plugin.dra.tracker import Tracker
from device_plugin.model.errors import UserError
from device_plugin.model.paths import DRIVER
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node

PERIOD = 2.0  # How soon a socket or a spec that someone removed is back.

log = logging.getLogger(__name__)


class DraFace:
    def __init__(
        self, node: Node, link: NodeLink, interceptors: Sequence[grpc.ServerInterceptor] = ()
    ) -> None:
        self._node = node
        self._loop = Loop("dra", self._step, None)  # It never waits for the API server.
        self._preparer = Preparer(node, link.node_name)
        self._offering = Offering(node, link, found_dra=self._loop.wake.set)
        self._tracker = Tracker(node, link, self._preparer)
        service = DraService(link.client, self._preparer)
        self._endpoints = Endpoints(node.paths, service, self._registered, interceptors)

    def start(self) -> None:
        self._preparer.refresh_specs()
        self._node.subscribe(self._loop.wake)
        for part in (self._loop, self._offering, self._tracker):
            part.start()

    def stop(self) -> None:
        self._node.unsubscribe(self._loop.wake)
        for part in (self._tracker, self._offering, self._loop):
            part.stop()
        self._endpoints.close()

    def _step(self) -> None:
        snapshot = self._node.snapshot()
        is_offering = self._offering.is_served and snapshot.config.api != "device-plugin"
        # Whatever the config says now, a pod with a claim cannot end until its unprepare is answered.
        if not (is_offering or snapshot.claims or self._tracker.expects_claims):
            self._endpoints.close()
            self._node.set_notice("dra-socket", None)
            self._loop.period = None
            return
        self._loop.period = PERIOD
        self._preparer.refresh_specs()
        try:
            self._endpoints.open()
            self._node.set_notice("dra-socket", None)
        except (OSError, UserError) as error:
            self._node.set_notice("dra-socket", f"Cannot serve claims: {error}. Check --kubelet-dir.")
            self._offering.set_kubelet_refuses(True)

    def _registered(self, error: str | None) -> None:
        self._offering.set_kubelet_refuses(error is not None)
        if error is None:
            log.info("The kubelet has registered the DRA driver %s.", DRIVER)
        self._node.set_notice(
            "dra-kubelet",
            error
            and f"No device is offered to claims, as the kubelet refuses the driver ({error}). "
            "Upgrade it to 1.34 or later, or use api: device-plugin.",
        )
