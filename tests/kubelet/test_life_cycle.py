import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from device_plugin.host import sockets
from device_plugin.kubelet.face import KubeletFace
from tests.rig import GAUDI, NIC, Rig, card, eventually


def lists_everything(kubelet):
    kubelet.wait(lambda: len(kubelet.healthy(GAUDI)) == len(kubelet.healthy(NIC)) == 8)


def test_each_card_is_listed_with_its_numa_node(rig):
    listed = rig.start_agent().lists[GAUDI]
    nodes = {id[5:7]: [node.ID for node in device.topology.nodes] for id, device in listed.items()}
    assert nodes == {"18": [0], "3c": [0], "4b": [0], "5d": [0], "9a": [1], "bb": [1], "ca": [1], "db": [1]}


def test_a_card_on_no_numa_node_has_no_topology_field(rig):
    (rig.sysfs.folder(card("18")) / "numa_node").write_text("-1\n")
    assert not rig.start_agent().lists[GAUDI][card("18")].HasField("topology")


def test_it_waits_for_a_kubelet_whose_folder_is_not_there_yet(rig):
    node = rig.start_node()
    face = rig.attach(KubeletFace(node, rig.scanner.scan_now))
    eventually(lambda: any("Waiting for the kubelet" in notice for notice in node.snapshot().notices))
    assert not face.is_ready()
    lists_everything(rig.start_kubelet())
    eventually(lambda: face.is_ready() and not node.snapshot().notices)


def test_kubelet_restarts_bring_the_same_ids_and_leak_nothing(rig):
    kubelet = rig.start_agent()
    ids = kubelet.healthy(GAUDI)

    def restart(times):
        for _ in range(times):
            kubelet.stop()
            kubelet.start()
            lists_everything(kubelet)
            assert kubelet.healthy(GAUDI) == ids

    restart(3)
    threads, descriptors = threading.active_count(), len(os.listdir("/proc/self/fd"))
    restart(47)
    eventually(lambda: threading.active_count() <= threads + 4)
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors + 4)


def test_it_registers_again_when_its_stream_ends_or_its_folder_is_recreated(rig):
    kubelet = rig.start_agent()
    kubelet.hang_up()
    lists_everything(kubelet)
    kubelet.stop()
    eventually(lambda: shutil.rmtree(rig.paths.device_plugin_dir, ignore_errors=True) or True)
    kubelet.start()
    lists_everything(kubelet)


def test_allocations_send_no_list(rig):
    kubelet = rig.start_agent()
    for number in range(4):
        kubelet.admit(f"pod{number}", {GAUDI: 1, NIC: 1})
    rig.set_status(card("db"), "Disabled")
    kubelet.wait(lambda: len(kubelet.healthy(GAUDI)) == 7)
    assert kubelet.messages == 3


def test_the_command_serves_privately_and_stops_cleanly_on_sigterm(rig):
    kubelet = rig.start_kubelet()
    process = rig.spawn("--log-format=json")
    lists_everything(kubelet)
    eventually(lambda: sockets.is_listening(rig.paths.status_socket))
    eventually((rig.paths.state_dir / "state.json").exists)
    own = [*rig.paths.device_plugin_dir.glob("numa-*"), rig.paths.state_dir, *rig.paths.state_dir.iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in own} == {0}
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 0
    assert list(rig.paths.device_plugin_dir.glob("numa-*")) == []
    assert {json.loads(line)["level"] for line in rig.log().splitlines()} == {"info"}


def test_a_second_agent_waits_for_the_first_to_stop(rig):
    kubelet = rig.start_kubelet()
    first = rig.spawn()
    lists_everything(kubelet)
    rig.spawn()
    eventually(lambda: "Another agent holds" in rig.log())
    assert kubelet.registrations == 2
    first.terminate()
    kubelet.wait(lambda: kubelet.registrations == 4 and len(kubelet.healthy(GAUDI)) == 8)


def test_a_late_driver_is_waited_for():
    with Rig("empty") as rig:
        rig.sysfs.function(card("18"), "1002:74a1", 0x120000, numa_node=0)
        kubelet = rig.start_kubelet()
        rig.spawn()
        eventually(lambda: "amdgpu" in rig.log())
        rig.sysfs.amd(card("18"), card=1, render=128)
        kubelet.wait(lambda: kubelet.healthy("amd.com/gpu") == {card("18")})


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--config=/no/such/file", "cannot read the config"),
        ("--host-root=/no/such/folder", "does not exist"),
        ("--simulate=refrence", "Choose one of reference"),
        ("--kubelet-dir=/dev/null/x", "cannot use the state folder"),
        ("--kubeconfig=/no/such/file", "kubeconfig"),
        (f"--device-plugin-dir=/{'x' * 120}", "shorter folder"),
    ],
)
def test_a_bad_flag_ends_with_the_cause_and_no_traceback(rig, flag, words):
    assert rig.spawn(flag).wait(30) == 1
    assert words in rig.log()
    assert "Traceback" not in rig.log()


def test_the_demo_gets_the_four_cards_of_one_numa_node():
    done = subprocess.run([sys.executable, "-m", "device_plugin", "demo"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "HABANA_VISIBLE_DEVICES=0,2,4,5\n" in done.stdout


def test_a_list_that_the_kubelet_could_not_receive_is_refused():
    pool = {"resource": "nvidia.com/gpu", "family": "nvidia", "replicas": 1024}
    with Rig("large", {"pools": [pool]}) as rig:
        assert rig.spawn().wait(30) == 1
        assert "65536 IDs, past the limit of 32768" in rig.log()


def test_no_socket_is_registered_that_a_starting_kubelet_has_just_removed(rig, monkeypatch):
    is_listening, register, sweeps, existed = sockets.is_listening, rig.kubelet.Register, [], []

    def sweep_once(path):
        if path.name == "kubelet.sock" and not sweeps:
            sweeps.extend(each.unlink() for each in path.parent.glob("numa-*.sock"))
        return is_listening(path)

    def look_and_register(request, context):
        existed.append((rig.paths.device_plugin_dir / request.endpoint).exists())
        return register(request, context)

    monkeypatch.setattr(sockets, "is_listening", sweep_once)
    rig.kubelet.Register = look_and_register
    rig.start_agent()
    assert (len(sweeps), existed) == (2, [True, True])


def test_a_pod_without_a_service_account_still_serves_the_kubelet(rig):
    kubelet = rig.start_kubelet()
    process = rig.spawn(env={"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1"})
    eventually(lambda: "Serving the device-plugin API alone" in rig.log())
    lists_everything(kubelet)
    assert process.poll() is None


def test_any_folders_that_the_kubelet_can_use_will_do(rig):
    deepest = rig.folder / ("d" * (sockets.MAX_PATH - len(f"{rig.folder}//kubelet.sock")))
    rig.paths = rig.kubelet.paths = replace(rig.paths, device_plugin_dir=deepest, kubelet_dir=deepest / "k")
    kubelet = rig.start_kubelet()
    process = rig.spawn()
    eventually(lambda: "`status` cannot reach this agent" in rig.log())
    lists_everything(kubelet)
    assert process.poll() is None


def test_the_longest_list_and_offer_that_the_limits_allow_get_through():
    pool = {"resource": "amd.com/gpu", "family": "amd", "replicas": 1024}
    with Rig("empty", {"pools": [pool]}) as rig:
        for number in range(32):
            rig.sysfs.amd(card(f"{16 + number:02x}"), card=number, render=128 + number)
        kubelet = rig.start_agent()
        assert len(kubelet.healthy("amd.com/gpu")) == 32_768
        assert len(kubelet.admit("pod", {"amd.com/gpu": 2})["amd.com/gpu"].answer.devices) == 5
