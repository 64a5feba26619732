"""The two gRPC services that the kubelet calls on a DRA driver, and their sockets."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import grpc

from device_plugin.cluster.client import ApiError, Client
from device_plugin.dra import allocation as allocations
from device_plugin.dra import edits, specs
from device_plugin.dra.preparer import Preparer
from device_plugin.host import sockets
from device_plugin.model.errors import Refusal
from device_plugin.model.paths import DRIVER, Paths
from device_plugin.wire.dra.v1 import api_pb2 as dra
from device_plugin.wire.dra.v1 import api_pb2_grpc as dra_grpc
from device_plugin.wire.pluginregistration.v1 import api_pb2 as registration
from device_plugin.wire.pluginregistration.v1 import api_pb2_grpc as registration_grpc

NO_SUCH_REQUEST = "(whole claim)"  # No container can name it, so only one that names no request matches.
STOP_GRACE = 1.0  # For a prepare that is under way. The kubelet repeats one that is cut off.

log = logging.getLogger(__name__)


class DraService(dra_grpc.DRAPluginServicer):
    """One claim's failure is its own, and never its batch's."""

    def __init__(self, client: Client, preparer: Preparer) -> None:
        self._client, self._preparer = client, preparer

    def NodePrepareResources(
        self, request: dra.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra.NodePrepareResourcesResponse:
        reply = dra.NodePrepareResourcesResponse()
        for claim in request.claims:
            answer = reply.claims[claim.uid]
            try:
                answer.devices.extend(list(self._prepare(claim)))
            except Exception as error:
                answer.error = _explain("prepare", claim, error)
        return reply

    def NodeUnprepareResources(
        self, request: dra.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra.NodeUnprepareResourcesResponse:
        reply = dra.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            answer = reply.claims[claim.uid]
            try:
                self._preparer.unprepare(claim.uid)
                log.info("Released claim %s/%s.", claim.namespace, claim.name)
            except Exception as error:
                answer.error = _explain("release", claim, error)
        return reply

    def _prepare(self, asked: dra.Claim) -> Iterator[dra.Device]:
        found = allocations.fetch(self._client, asked.namespace, asked.name) if asked.name else None
        if found is None or found.uid != asked.uid:
            raise Refusal("it has been deleted" + (", and another has its name" if found else ""))
        if not found.results:
            raise Refusal(f"it has no device of {DRIVER} allocated")
        claim, made = self._preparer.prepare(found)
        log.info("Prepared %s: %s.", claim, ", ".join(result.device for result in found.results))
        unanswered = list(found.results)
        for part, entry in edits.entries(claim).items():
            result = next(
                each for each in unanswered if (each.parent, each.device) == (entry.request, entry.name)
            )
            unanswered.remove(result)
            # Ours is last, so that its variables win over those of a vendor's spec.
            ids = [*made.parts[part].cdi_devices, specs.device_id(claim.uid, part)]
            yield dra.Device(
                request_names=[entry.request],
                pool_name=result.pool,
                device_name=result.device,
                cdi_device_ids=ids,
                share_id=result.share_id,
            )
        if edits.needs_whole_claim_part(made):
            yield dra.Device(
                request_names=[NO_SUCH_REQUEST],
                pool_name=result.pool,
                device_name=result.device,
                cdi_device_ids=[specs.device_id(claim.uid, edits.WHOLE_CLAIM)],
            )


class _Registration(registration_grpc.RegistrationServicer):
    def __init__(self, endpoint: Path, registered: Callable[[str | None], None]) -> None:
        self._endpoint, self._registered = endpoint, registered

    def GetInfo(
        self, request: registration.InfoRequest, context: grpc.ServicerContext
    ) -> registration.PluginInfo:
        return registration.PluginInfo(
            type="DRAPlugin", name=DRIVER, endpoint=str(self._endpoint), supported_versions=["v1.DRAPlugin"]
        )

    def NotifyRegistrationStatus(
        self, request: registration.RegistrationStatus, context: grpc.ServicerContext
    ) -> registration.RegistrationStatusResponse:
        self._registered(None if request.plugin_registered else request.error or "it gave no reason")
        return registration.RegistrationStatusResponse()


class Endpoints:
    """The kubelet finds the registration socket by itself, also after its own restart.

    `registered` is called with the kubelet's error, or with None.
    """

    def __init__(
        self,
        paths: Paths,
        service: DraService,
        registered: Callable[[str | None], None],
        interceptors: Sequence[grpc.ServerInterceptor],
    ) -> None:
        self._service_socket = paths.state_dir.absolute() / "dra.sock"
        self._registry_socket = paths.registry_dir / f"{DRIVER}-reg.sock"
        self._service, self._interceptors = service, interceptors
        self._registration = _Registration(self._service_socket, registered)
        self._servers: list[sockets.Server] = []

    def open(self) -> None:
        """Does nothing while both sockets are in place. Raises OSError or UserError."""
        if len(self._servers) == 2 and all(server.in_place for server in self._servers):
            return
        self.close()
        self._registry_socket.parent.mkdir(parents=True, exist_ok=True)
        # The service comes first, because the kubelet dials it as soon as it sees the other.
        self._servers.append(
            sockets.Server(
                self._service_socket,
                lambda server: dra_grpc.add_DRAPluginServicer_to_server(self._service, server),
                self._interceptors,
            )
        )
        self._servers.append(
            sockets.Server(
                self._registry_socket,
                lambda server: registration_grpc.add_RegistrationServicer_to_server(
                    self._registration, server
                ),
            )
        )

    def close(self) -> None:
        while self._servers:
            self._servers.pop().stop(STOP_GRACE)


def _explain(verb: str, claim: dra.Claim, error: Exception) -> str:
    """Log a failure, and return the text for the pod's event."""
    expected = isinstance(error, Refusal | ApiError)
    reason = f"cannot read it from the API server: {error}" if isinstance(error, ApiError) else str(error)
    message = f"claim {claim.namespace}/{claim.name}: {reason if expected else repr(error)}"
    log.warning("Cannot %s %s.", verb, message.rstrip("."), exc_info=not expected)
    return message.encode(errors="replace").decode()
