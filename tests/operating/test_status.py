"""`status`, and the socket behind it."""

import socket
import stat

import pytest

from device_plugin.model.holds import Claim, ClaimedDevice, Pod
from device_plugin.status.server import StatusServer
from tests.operating.commands import place, run, run_json, set_card_status
from tests.rig import GAUDI, eventually


@pytest.fixture
def served(rig):
    rig.start_agent()
    rig.attach(StatusServer(rig.node))
    return rig


def devices(rig):
    return {device["address"][5:7]: device for device in run_json(rig.paths, "status")["devices"]}


def test_each_device_has_its_state_and_the_reason(rig):
    rig.configure({"cordon": ["0000:ca:00.0"]})
    set_card_status(rig, "db", "Needs reset")
    rig.attach(StatusServer(rig.start_node()))
    eventually(lambda: rig.node.snapshot().faults)
    rig.node.set_standby({"nic": "the plugin at rdma.sock"})

    found = devices(rig)

    states = {bus: found[bus]["state"] for bus in ("18", "db", "ca", "19", "05")}
    assert states == {
        "18": "healthy",
        "db": "unhealthy",
        "ca": "cordoned",
        "19": "standby",
        "05": "not-offered",
    }
    assert "Needs reset" in found["db"]["reason"]
    assert "uplink" in found["05"]["reason"]
    assert [bus for bus in states if found[bus]["free"]] == ["18"]
    assert "its status is 'Needs reset'" in run(rig.paths, "status").stdout


def test_holders_are_named_with_their_api(served):
    place(served, "uid-1", cards="18 9a")
    card = ClaimedDevice(request="card", name="card", key="0000:3c:00.0")
    served.node.prepare(Claim(uid="c", namespace="ml", name="one", pods=("uid-2",), devices=(card,)))
    served.node.set_pods(
        [
            Pod(uid="uid-1", namespace="ml", name="old"),
            Pod(uid="uid-2", namespace="ml", name="new", claims={"worker": ("one",)}),
        ]
    )
    served.kubelet.allocate(GAUDI, ["0000:4b:00.0"])

    lines = [" ".join(line.split()) for line in run(served.paths, "status").stdout.splitlines()]

    assert "0000:18:00.0 habana.ai/gaudi 0 healthy ml/old/main (device-plugin)" in lines
    assert "0000:3c:00.0 habana.ai/gaudi 0 healthy ml/new/worker (dra, claim ml/one)" in lines
    assert "0000:4b:00.0 habana.ai/gaudi 0 healthy a pod being admitted (device-plugin)" in lines
    assert lines[-3:] == [
        "ml/new/worker 1 0 shared yes",
        "ml/old/main 2 0 shared NO",
        "its 2 cards span NUMA nodes 0, 1, and would fit in 1",
    ]


def test_without_an_api_server_pods_are_named_by_their_log_folder_or_uid(served):
    (served.paths.host_root / "var/log/pods/ml_train_uid-1").mkdir(parents=True)
    place(served, "uid-1", cards="18")
    place(served, "uid-2", cards="3c")
    output = run(served.paths, "status").stdout
    assert "ml/train/main" in output
    assert "uid-2/main" in output


def test_text_cannot_drive_the_terminal(served):
    served.node.set_notice("test", "\x1b]0;title\x07 caf\xe9")
    assert r"\x1b]0;title\x07 caf\xe9" in run(served.paths, "status").stdout


def test_socket_is_private_and_silent_clients_block_nobody(served):
    assert stat.S_IMODE(served.paths.status_socket.stat().st_mode) == 0o600
    served.node.set_notice("test", "x" * (1 << 20))  # More than a socket's buffer takes.
    with socket.socket(socket.AF_UNIX) as stuck:
        stuck.connect(str(served.paths.status_socket))
        assert len(devices(served)) == 18


def test_with_no_agent_the_error_says_where_to_run_it(served):
    served.stop_agent()
    result = run(served.paths, "status")
    assert result.exit_code == 1
    assert "no agent answers" in result.stderr
    assert "kubectl exec" in result.stderr


def test_failure_to_listen_is_a_notice(rig):
    node = rig.start_node()
    rig.paths.status_socket.mkdir()
    rig.attach(StatusServer(node))
    assert any("status.sock" in notice for notice in node.snapshot().notices)
