"""The floor: a grpcio plugin on the agent's stubs that registers, sends one list and does no work."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2_grpc

RESOURCE = "example.com/floor"


class Empty(api_pb2_grpc.DevicePluginServicer):
    def GetDevicePluginOptions(self, request, context):
        return api.DevicePluginOptions()

    def ListAndWatch(self, request, context):
        yield api.ListAndWatchResponse(devices=[api.Device(ID="0", health="Healthy")])
        threading.Event().wait()

    def GetPreferredAllocation(self, request, context):
        return api.PreferredAllocationResponse()

    def Allocate(self, request, context):
        return api.AllocateResponse()

    def PreStartContainer(self, request, context):
        return api.PreStartContainerResponse()


def serve(folder):
    server = grpc.server(ThreadPoolExecutor(16))
    api_pb2_grpc.add_DevicePluginServicer_to_server(Empty(), server)
    server.add_insecure_port(f"unix:{folder}/floor.sock")
    server.start()
    with grpc.insecure_channel(f"unix:{folder}/kubelet.sock") as channel:
        request = api.RegisterRequest(version="v1beta1", endpoint="floor.sock", resource_name=RESOURCE)
        api_pb2_grpc.RegistrationStub(channel).Register(request)
    server.wait_for_termination()


if __name__ == "__main__":
    serve(sys.argv[1])
