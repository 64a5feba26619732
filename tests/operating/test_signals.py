"""Metrics, probes, Events and labels."""

import http.client
import re
import socket
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from device_plugin.kubelet.face import KubeletFace
from device_plugin.metrics import Metrics
from device_plugin.metrics.server import parse_address
from device_plugin.model.device import Device, Location
from device_plugin.model.errors import UserError
from device_plugin.model.grant import Grant
from device_plugin.model.holds import Claim, ClaimedDevice, Pod
from device_plugin.model.inventory import Inventory, Offer
from device_plugin.status import announcer
from device_plugin.status.labels import OWNED_PREFIXES, node_labels
from tests.operating.commands import place, set_card_status
from tests.rig import GAUDI, eventually

REPOSITORY = Path(__file__).parents[2]
PREFIX = "numa_device_plugin_"


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        yield holder


def fetch(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    except ConnectionRefusedError:
        return None
    finally:
        connection.close()


@pytest.fixture
def port(rig, taken_port):
    """The metrics port of a running agent."""
    number = taken_port.getsockname()[1]
    taken_port.close()
    kubelet, node = rig.start_kubelet(), rig.start_node()
    metrics = rig.attach(Metrics(node, f"127.0.0.1:{number}", alive=lambda: True, ready=lambda: False))
    rig.attach(KubeletFace(node, rig.scanner.scan_now, [metrics.interceptor]))
    kubelet.wait(lambda: len(kubelet.lists) == 2)
    eventually(lambda: fetch(number, "/healthz"))
    return number


def value(port, name, **labels):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.name == PREFIX + name]
    (found,) = (sample.value for sample in samples if labels.items() <= sample.labels.items())
    return found


def test_metrics_follow_holders_alignment_and_health(rig, port):
    assert value(port, "fragmentation_ratio", resource=GAUDI) == 0
    place(rig, "uid", cards="18 3c 9a bb")
    rig.node.set_pods([Pod(uid="uid", namespace="ml", name='a"b')])
    assert value(port, "fragmentation_ratio", resource=GAUDI) == 0.5
    assert value(port, "device_holder", device="0000:18:00.0", namespace="ml", pod='a"b') == 1
    assert value(port, "container_misaligned", container="main") == 1

    set_card_status(rig, "db", "Disabled")
    eventually(lambda: value(port, "device_healthy", device="0000:db:00.0") == 0)
    assert value(port, "devices", resource=GAUDI, state="unhealthy") == 1
    assert value(port, "free_devices", resource=GAUDI, numa_node="1") == 1


def test_calls_are_timed_and_failures_counted(rig, port):
    rig.kubelet.allocate(GAUDI, ["0000:18:00.0"])
    with pytest.raises(grpc.RpcError, match="no-such-card"):
        rig.kubelet.allocate(GAUDI, ["no-such-card"])
    eventually(lambda: value(port, "rpc_duration_seconds_count", method="Allocate") == 2)
    assert value(port, "rpc_failures_total", method="Allocate") == 1


def test_probes_answer_beside_a_silent_client(port):
    with socket.create_connection(("127.0.0.1", port)):
        assert [fetch(port, path)[0] for path in ("/healthz", "/readyz?x", "/other")] == [200, 503, 404]


def test_docs_list_every_metric_and_the_alerts_use_no_other(port):
    served = set(re.findall(rf"# TYPE {PREFIX}(\w+)", fetch(port, "/metrics")[1]))
    docs = (REPOSITORY / "docs/metrics.md").read_text()
    rules = (REPOSITORY / "manifests/chart/alerts.yaml").read_text()
    assert [name for name in (*served, *re.findall(r"alert: (\w+)", rules)) if f"`{name}`" not in docs] == []
    assert {name.removesuffix("_bucket") for name in re.findall(rf"{PREFIX}(\w+)", rules)} <= served


def test_taken_port_is_a_notice_until_it_is_free(rig, taken_port):
    number, node = taken_port.getsockname()[1], rig.start_node()
    rig.attach(Metrics(node, f"127.0.0.1:{number}", alive=lambda: True, ready=lambda: True))
    assert "Address already in use" in eventually(lambda: node.snapshot().notices)[0]
    taken_port.close()
    eventually(lambda: not node.snapshot().notices)
    assert fetch(number, "/readyz") == (200, "ok\n")


@pytest.mark.parametrize(
    ("address", "parsed"), [(":80", ("", 80)), ("localhost:1", ("localhost", 1)), ("[::1]:9", ("::1", 9))]
)
def test_address_forms(address, parsed):
    assert parse_address(address) == parsed


@pytest.mark.parametrize("address", ["9479", ":", ":0", ":65536", "::1:80", "[x]:80", "a b:80", "a..b:80"])
def test_bad_address_is_refused_with_the_forms(address):
    with pytest.raises(UserError, match="HOST:PORT"):
        parse_address(address)


class Link:
    def __init__(self):
        self.events, self.labels = [], []

    def post_pod_event(self, pod, reason, message):
        self.events.append((pod.name, reason, message))

    def post_node_event(self, reason, message, *, warning):
        self.events.append(("node", reason, message))

    def set_labels(self, labels, owned_prefixes):
        self.labels.append(labels)

    def told(self):
        return [event[:2] for event in self.events]


@pytest.fixture
def link(rig, monkeypatch):
    monkeypatch.setattr(announcer, "SETTLE_SECONDS", 0.02)
    rig.start_agent()
    rig.node.set_pods(Pod(uid=name, namespace="ml", name=name) for name in ("first", "second", "third"))
    return Link()


def test_fault_and_recovery_are_told_once_across_a_restart(rig, link):
    place(rig, "first", cards="18")
    before = rig.attach(announcer.Announcer(rig.node, link, label_node=False))
    set_card_status(rig, "18", "Disabled")
    eventually(lambda: len(link.events) == 2)
    before.stop()
    rig.attach(announcer.Announcer(rig.node, link, label_node=False))
    set_card_status(rig, "18", "Operational")
    eventually(lambda: len(link.events) > 2)

    assert link.told() == [
        ("node", "DeviceUnhealthy"),
        ("first", "DeviceUnhealthy"),
        ("node", "DeviceRecovered"),
    ]
    assert link.events[0][2] == "GAUDI2 0000:18:00.0 is unhealthy: its status is 'Disabled'"
    assert link.labels == []


def test_fault_with_a_grace_is_not_taken_for_a_recovery_after_a_restart(rig, monkeypatch):
    monkeypatch.setattr(announcer, "RESTART_SECONDS", 600)
    link = Link()
    set_card_status(rig, "18", "Disabled")
    rig.attach(announcer.Announcer(rig.start_node(), link, label_node=False))
    eventually(lambda: link.events)
    rig.stop_agent()
    set_card_status(rig, "18", "In reset")
    set_card_status(rig, "db", "Disabled")
    rig.attach(announcer.Announcer(rig.start_node(), link, label_node=False))
    eventually(lambda: "0000:db:00.0" in link.events[-1][2])
    assert link.told() == [("node", "DeviceUnhealthy")] * 2


def test_misaligned_container_is_told_once_and_not_before_its_claim_is_prepared(rig, link):
    nic = ClaimedDevice(request="nic", name="nic", key="0000:19:00.0")
    claim = Claim(uid="c", namespace="ml", name="nic", pods=("second",), devices=(nic,))
    second = Pod(uid="second", namespace="ml", name="second", claims={"main": ("nic",)})
    rig.node.set_pods([*rig.node.snapshot().pods.values(), second])
    rig.node.set_expected_claims([claim])
    place(rig, "second", cards="db")
    place(rig, "first", cards="18 9a")
    before = rig.attach(announcer.Announcer(rig.node, link, label_node=False))
    eventually(lambda: link.events)
    before.stop()
    assert link.told() == [("first", "DevicesMisaligned")]

    rig.attach(announcer.Announcer(rig.node, link, label_node=False))
    rig.node.prepare(claim)
    eventually(lambda: len(link.events) > 1)
    assert link.told() == [("first", "DevicesMisaligned"), ("second", "DevicesMisaligned")]


def test_node_is_labelled_with_model_count_and_topology(rig, link):
    rig.attach(announcer.Announcer(rig.node, link, label_node=True))
    (labels,) = eventually(lambda: link.labels)
    assert {name.removeprefix("dra.numa/"): value for name, value in labels.items()} == {
        "gaudi.model": "GAUDI2",
        "gaudi.count": "8",
        "gaudi.per-numa-node": "4",
        "numa-nodes": "2",
        "nic.model": "ConnectX",
        "nic.count": "8",
        "nic.per-numa-node": "4",
    }
    assert all(name.startswith(OWNED_PREFIXES) for name in labels)
    assert not "dra.numa/config".startswith(OWNED_PREFIXES)


@given(st.text(max_size=100))
def test_any_model_makes_a_legal_label(model):
    device = Device(id="a", family="amd", kind="gpu", location=Location(address="a"), model=model)
    offer = Offer(device=device, resource="amd.com/gpu", ids=("a",), grant=Grant())
    label = node_labels(Inventory(offers=(offer,)))["dra.numa/gpu.model"]
    assert re.fullmatch(r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?", label)
