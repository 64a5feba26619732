import contextlib
import socket
import struct
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from device_plugin.nri import frames, ttrpc
from device_plugin.nri.face import NriFace
from device_plugin.simulate.runtime import PluginError, cpus_of
from device_plugin.wire.nri import ttrpc_pb2
from device_plugin.wire.nri.v1alpha1 import api_pb2 as api
from tests.nri.rig import PODS
from tests.rig import Rig, eventually

MESSAGES = st.builds(
    frames.Message, st.sampled_from([1, 2]), st.integers(0, 2**32 - 1), st.integers(0, 255), st.binary()
)


@settings(derandomize=True, deadline=None)
@given(st.lists(MESSAGES), st.integers(1, 50), st.integers(1, 50))
def test_messages_survive_any_cut_into_frames_and_reads(messages, frame_size, read_size):
    data = b"".join(frame for message in messages for frame in frames.encode(message, frame_size))
    parser = frames.Parser()
    reads = (data[start : start + read_size] for start in range(0, len(data), read_size))
    assert [message for read in reads for message in parser.feed(read)] == messages


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary() | st.binary().map(lambda b: struct.pack(">II", 1, len(b)) + b)))
def test_any_bytes_give_messages_or_a_protocol_error(reads):
    parser = frames.Parser()
    with contextlib.suppress(frames.ProtocolError):
        bodies = [message.body for read in reads for message in parser.feed(read)]
        assert sum(map(len, bodies)) <= sum(map(len, reads))


@pytest.mark.parametrize(
    "header",
    [
        pytest.param(struct.pack(">II", 1, frames.MAX_FRAME + 1), id="frame"),
        pytest.param(struct.pack(">IIIIBB", 1, 10, frames.MAX_MESSAGE + 1, 1, 1, 0), id="message"),
    ],
)
def test_an_oversized_length_is_refused_before_its_bytes_come(header):
    with pytest.raises(frames.ProtocolError, match="past the limit"):
        frames.Parser().feed(header)


def test_a_reply_that_may_have_been_late_ends_the_connection():
    call = ttrpc_pb2.Request(service=ttrpc.PLUGIN_SERVICE, method="Synchronize", timeout_nano=1)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(*frames.encode(frames.Message(1, 1, frames.REQUEST, call.SerializeToString())))
        with pytest.raises(frames.ProtocolError, match="too late"):
            ttrpc.serve(ours, {"Synchronize": lambda _: b""})


def test_an_unknown_method_is_answered_with_code_12(nri):
    connection = nri().runtime.connections[0]
    with pytest.raises(PluginError) as error:
        connection.call("UpdatePodSandbox", api.HookRequest())
    assert error.value.code == 12
    assert connection.call("Shutdown", api.HookRequest()) == b""


def test_a_damaged_stream_is_dropped_and_the_face_connects_again(nri):
    rig = nri(PODS)
    rig.runtime.connections[0].link.sendall(b"\xff" * 16)
    eventually(lambda: len(rig.runtime.connections) == 2)
    assert len(cpus_of(rig.run_guaranteed("a", 2))) == 2


def test_a_synchronize_in_parts_is_answered_once_in_small_frames(nri):
    rig = nri(PODS)
    rig.stop_agent()
    others = [rig.run_plain(f"plain{number}") for number in range(450)]
    holder = rig.run_guaranteed("holder", 2)
    rig.restart()
    assert len(cpus_of(holder)) == 2
    assert {cpus_of(other) for other in others} == {rig.cpus.online - cpus_of(holder)}
    assert len(rig.runtime.updated) == 451


def test_a_variable_that_is_not_utf8_spoils_nothing(nri):
    rig = nri(PODS)
    rig.stop_agent()
    holder = rig.run_guaranteed("a", 2)
    holder.env.append(b"ODD=\xff")
    rig.restart()
    assert len(cpus_of(holder)) == 2


def test_without_a_socket_the_face_says_nothing(caplog):
    with Rig() as rig:
        rig.start_node()
        caplog.clear()
        rig.attach(NriFace(rig.node, None))
        assert not rig.node.snapshot().nri_connected
    assert not [record for record in caplog.records if record.name.startswith("device_plugin.nri")]


def test_importing_the_face_loads_no_heavy_library():
    code = "import sys, device_plugin.nri.face; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"pyroute2", "ctypes", "device_plugin.wire.nri"} & set(loaded.split())
