"""When NICs move. A table stands in for the kernel; tests/e2e/test_nic_move.py moves a real link."""

import shutil
import socket
import struct
import threading

import msgspec
import pytest

from device_plugin.host import netlink, rdma
from device_plugin.model.holds import NicMove
from device_plugin.nri import nics
from device_plugin.simulate.runtime import PluginError
from tests.rig import card, claim_of, eventually

FIRST, SECOND, UPLINK = card("19"), card("3d"), card("05")


class Kernel:
    def __init__(self):
        self.inside = {}  # By key: the namespace's file.
        self.broken = set()
        self.moves = 0
        self.ready = threading.Event()
        self.ready.set()

    def read_host_link(self, root, move):
        rest = {"kind": None, "mac": None, "rdma_device": None, "addresses": {}, "routes": ()}
        return netlink.HostLink(key=move.key, name=move.host_name, mtu=1500, up=True, **rest)

    def move_in(self, root, was, move, netns):
        self.ready.wait()
        self.inside[was.key] = netns
        self.moves += 1
        if was.key in self.broken:
            raise OSError("the kernel refused the MTU")

    def move_back(self, root, was, netns):
        self.ready.wait()
        self.inside.pop(was.key, None)


@pytest.fixture
def kernel(monkeypatch):
    kernel = Kernel()
    for name in ("read_host_link", "move_in", "move_back"):
        monkeypatch.setattr(netlink, name, getattr(kernel, name))
    monkeypatch.setattr(netlink, "preload", lambda: None)
    monkeypatch.setattr(nics, "HOOK_SECONDS", 10)
    yield kernel
    kernel.ready.set()


def claim_nics(rig, *keys):
    moves = tuple(NicMove(key=key, host_name=f"was{key[5:7]}") for key in keys)
    rig.node.prepare(msgspec.structs.replace(claim_of("c", *keys), pods=("a",), nic_moves=moves))


def netns(rig, name="one"):
    """Return a namespace as the runtime names it, behind the link that hosts have at /var/run."""
    root = rig.paths.host_root
    for folder in ("run/netns", "var"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    if not (root / "var/run").is_symlink():
        (root / "var/run").symlink_to("/run")
    (root / "run/netns" / name).touch()
    return f"/var/run/netns/{name}"


@pytest.mark.parametrize("state_change", [True, False], ids=["older-runtime", "newer-runtime"])
def test_a_nic_moves_once_into_its_own_pod_and_back_when_that_stops(nri, kernel, state_change):
    rig = nri(state_change=state_change)
    claim_nics(rig, FIRST)
    rig.runtime.run_pod("other", netns=netns(rig, "other"))
    pod = rig.runtime.run_pod("a", netns=netns(rig))
    rig.restart()
    rig.run(pod)
    assert (kernel.inside, kernel.moves) == ({FIRST: rig.paths.host_root / "run/netns/one"}, 1)
    rig.runtime.stop_pod(pod)
    assert kernel.inside == {}


def test_one_failure_undoes_every_move_and_fails_the_sandbox(nri, kernel):
    rig = nri()
    claim_nics(rig, FIRST, SECOND)
    kernel.broken.add(SECOND)
    with pytest.raises(PluginError, match=f"{SECOND} into pod default/a: the kernel refused the MTU"):
        rig.runtime.run_pod("a", netns=netns(rig))
    assert (kernel.inside, kernel.moves) == ({}, 2)


def test_the_uplink_is_never_moved(nri, kernel):
    rig = nri()
    claim_nics(rig, UPLINK)
    with pytest.raises(PluginError, match="uplink is never moved"):
        rig.runtime.run_pod("a", netns=netns(rig))
    assert kernel.moves == 0


@pytest.mark.parametrize("path", [None, "/proc/self/ns/net"])
def test_a_pod_on_the_hosts_network_is_refused(nri, kernel, path):
    rig = nri()
    claim_nics(rig, FIRST)
    with pytest.raises(PluginError, match="host's network"):
        rig.runtime.run_pod("a", netns=path)


def test_a_slow_move_goes_on_and_no_container_starts_before_its_end(nri, kernel, monkeypatch):
    rig = nri()
    claim_nics(rig, FIRST)
    monkeypatch.setattr(nics, "HOOK_SECONDS", 0.01)
    kernel.ready.clear()
    pod = rig.runtime.run_pod("a", netns=netns(rig))
    with pytest.raises(PluginError, match="still on their way"):
        rig.run(pod)
    monkeypatch.setattr(nics, "HOOK_SECONDS", 10)
    kernel.ready.set()
    rig.run(pod)
    assert kernel.moves == 1


def test_a_nic_comes_back_without_nri_once_its_claim_is_unprepared(nri, kernel):
    rig = nri()
    claim_nics(rig, FIRST)
    rig.runtime.run_pod("a", netns=netns(rig))
    rig.stop_agent()
    rig.runtime.stop()
    rig.start_node().unprepare("c")
    rig.attach_face()
    eventually(lambda: not kernel.inside)


def test_a_nic_comes_back_when_its_namespace_goes_without_a_hook(nri, kernel):
    rig = nri()
    claim_nics(rig, FIRST)
    rig.runtime.run_pod("a", netns=netns(rig))
    shutil.rmtree(rig.paths.host_root / "run/netns")
    eventually(lambda: not kernel.inside)


def test_a_nic_follows_its_pod_to_a_sandbox_that_started_while_we_were_away(nri, kernel):
    rig = nri()
    claim_nics(rig, FIRST)
    old = rig.runtime.run_pod("a", netns=netns(rig))
    rig.stop_agent()
    rig.runtime.stop_pod(old)
    rig.runtime.run_pod("a", netns=netns(rig, "two"))
    rig.restart()
    assert eventually(lambda: rig.events)[0][:2] == ("a", "NICMovedLate")
    assert kernel.inside[FIRST].name == "two"


def test_a_late_move_that_is_refused_is_reported_on_the_pod(nri, kernel):
    rig = nri()
    claim_nics(rig, UPLINK)
    rig.stop_agent()
    rig.runtime.run_pod("a", netns=netns(rig))
    rig.restart()
    pod, reason, message = eventually(lambda: rig.events)[0]
    assert (pod, reason, kernel.moves) == ("a", "NICNotMoved", 0)
    assert "uplink" in message


class RdmaSocket:
    """Answers as the kernel does, with the devices mlx5_1 and mlx5_10."""

    def __init__(self, error):
        self.error = error
        self.sent = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def send(self, data):
        self.sent.append(data)

    def recv(self, _):
        def message(kind, body):
            return struct.pack("=IHHII", 16 + len(body), kind, 0, 1, 0) + body

        if len(self.sent) > 1:
            return message(2, struct.pack("=i", -self.error) + self.sent[-1][:16])
        devices = [(4, b"mlx5_10\0"), (7, b"mlx5_1\0")]
        bodies = [struct.pack("=HHIHH8s", 8, 1, index, 4 + len(name), 2, name) for index, name in devices]
        return b"".join(message(0x1401, body) for body in bodies) + message(3, bytes(4))


def test_an_rdma_device_is_moved_by_its_index(monkeypatch):
    kernel = RdmaSocket(error=0)
    monkeypatch.setattr(socket, "socket", lambda *_: kernel)
    assert rdma.move("mlx5_1", 33)
    assert struct.unpack("=IHHIIHHIHHI", kernel.sent[1]) == (32, 0x1402, 5, 1, 0, 8, 1, 7, 8, 68, 33)


def test_an_rdma_device_that_is_absent_or_refused_is_told_apart(monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: RdmaSocket(error=1))
    assert not rdma.move("mlx5_2", 33)
    with pytest.raises(PermissionError):
        rdma.move("mlx5_1", 33)
