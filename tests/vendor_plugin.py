"""A stand-in for a vendor's plugin on the reference host, whose IDs are serial numbers."""

import threading

from device_plugin.host import sockets
from device_plugin.simulate.hosts import REFERENCE_CARDS
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc
from tests.rig import GAUDI


class VendorPlugin(api_pb2_grpc.DevicePluginServicer):
    """Serves inside a `with` block. SERIALn is the card accelN."""

    def __init__(self, folder, socket_name="habanalabs.sock"):
        self._path = folder / socket_name
        self._stopping = threading.Event()

    def __enter__(self):
        self._server = sockets.Server(
            self._path, lambda server: api_pb2_grpc.add_DevicePluginServicer_to_server(self, server)
        )
        request = api.RegisterRequest(version="v1beta1", endpoint=self._path.name, resource_name=GAUDI)
        with sockets.channel(self._path.with_name("kubelet.sock")) as channel:
            api_pb2_grpc.RegistrationStub(channel).Register(request, timeout=20)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._server.stop()

    def GetDevicePluginOptions(self, request, context):
        return api.DevicePluginOptions()

    def ListAndWatch(self, request, context):
        response = api.ListAndWatchResponse()
        for _, index, _, node in REFERENCE_CARDS:
            response.devices.add(ID=f"SERIAL{index}", health="Healthy").topology.nodes.add(ID=node)
        yield response
        self._stopping.wait()

    def Allocate(self, request, context):
        response = api.AllocateResponse()
        for container in request.container_requests:
            answer = response.container_responses.add()
            for serial in container.devices_ids:
                node = f"/dev/accel/accel{serial.removeprefix('SERIAL')}"
                answer.devices.add(container_path=node, host_path="/dev/null", permissions="rw")
        return response
