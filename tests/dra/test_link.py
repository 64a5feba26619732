"""The client, its watches, and the node's link to the API server."""

import pytest

from device_plugin.cluster import link as link_module
from device_plugin.cluster import watch
from device_plugin.cluster.client import NODES, connect, path
from device_plugin.cluster.link import NodeLink
from device_plugin.cluster.pods import read_pod
from device_plugin.model.errors import UserError
from device_plugin.model.holds import Pod
from tests.dra.conftest import settle
from tests.dra.driver import NODE
from tests.rig import eventually


@pytest.fixture
def start(api, rig):
    def start():
        client = connect(api.write_kubeconfig(rig.folder / "kubeconfig"))
        return rig.attach(NodeLink(client, NODE, rig.start_node()))

    api.put("nodes", {"metadata": {"name": NODE, "labels": {"ours/old": "1", "theirs": "1"}}})
    return start


def add_pod(api, name, node=NODE, **metadata):
    api.put(
        "pods",
        {"metadata": {"name": name, "namespace": "ns", "uid": name, **metadata}, "spec": {"nodeName": node}},
    )


def pods(rig):
    return set(rig.node.snapshot().pods)


def notices(rig):
    return rig.node.snapshot().notices


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not a kubeconfig"),
        (b"[1]", "not a kubeconfig"),
        (b"token: [secret", "not valid YAML"),
        (b"\xff\x00", "not valid YAML"),
        (b"kind: Config", "lacks 'clusters'"),
        (b"{clusters: [], contexts: []}", "No current context"),
    ],
)
def test_bad_kubeconfig_is_refused_and_no_other_is_tried(api, tmp_path, monkeypatch, content, cause):
    monkeypatch.setenv("KUBECONFIG", str(api.write_kubeconfig(tmp_path / "other")))
    if content is not None:
        (tmp_path / "config").write_bytes(content)
    with pytest.raises(UserError, match=cause) as refusal:
        connect(tmp_path / "config")
    assert "secret" not in str(refusal.value)


def test_kubeconfig_with_a_byte_order_mark_works_and_a_rotated_token_is_read_again(api, tmp_path):
    token = tmp_path / "token"
    token.write_text("old")
    file = api.write_kubeconfig(tmp_path / "config", {"tokenFile": str(token)})
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes() + b"\r\n")
    client = connect(file)
    assert api.requests == []
    client.get(NODES)
    token.write_text("new")
    api.refusals[None] = 401
    with pytest.raises(link_module.ApiError):
        client.get(NODES)
    assert api.authorization == "Bearer new"


def test_name_cannot_leave_its_path_segment():
    assert path("/c", "../a?b", "..") == "/c/%2E%2E%2Fa%3Fb/%2E%2E"


def test_only_this_nodes_pods_are_followed(api, rig, start, monkeypatch):
    monkeypatch.setattr(watch, "PAGE", 2)
    for name in "abc":
        add_pod(api, name)
    add_pod(api, "elsewhere", node="other")
    start()
    eventually(lambda: pods(rig) == {"a", "b", "c"})
    add_pod(api, "static", annotations={"kubernetes.io/config.mirror": "0abc", "note": "one\u2028two"})
    api.remove("pods", "a", "ns")
    eventually(lambda: pods(rig) == {"b", "c", "0abc"})
    assert api.requests.count(("WATCH", "pods")) == 1


def test_pod_maps_containers_to_named_and_generated_claims():
    uses = lambda name, *claims: {"name": name, "resources": {"claims": [{"name": c} for c in claims]}}  # noqa: E731
    sources = [
        {"name": "n", "resourceClaimName": "named"},
        {"name": "t"},
        {"name": "u", "resourceClaimName": "idle"},
    ]
    found = read_pod(
        {
            "metadata": {
                "name": "p",
                "namespace": "ns",
                "uid": "u",
                "annotations": {"kubernetes.io/config.mirror": "a-b"},
            },
            "spec": {
                "resourceClaims": sources,
                "initContainers": [uses("i", "n")],
                "containers": [uses("m", "n", "t")],
            },
            "status": {
                "phase": "Failed",
                "resourceClaimStatuses": [{"name": "t", "resourceClaimName": "p-t-x"}],
            },
        }
    )
    claims = {"i": ("named",), "m": ("named", "p-t-x")}
    assert found.pod == Pod(uid="u", namespace="ns", name="p", finished=True, claims=claims)
    assert found.claim_names == {"named", "p-t-x", "idle"}


def test_outage_is_one_notice_and_loses_neither_pods_nor_events(api, rig, start):
    add_pod(api, "a")
    link = start()
    eventually(lambda: pods(rig))
    api.refusals[None] = 503
    api.end_watches()
    link.post_pod_event(rig.node.snapshot().pods["a"], "Why", "é" * 2000)
    eventually(lambda: notices(rig))
    settle()
    assert len(notices(rig)) == 1
    assert pods(rig) == {"a"}
    api.remove("pods", "a", "ns")
    api.refusals.clear()
    eventually(lambda: not pods(rig) and not notices(rig) and api.items("events"))
    (event,) = api.items("events")
    assert (event["type"], event["involvedObject"]["uid"], event["message"]) == ("Warning", "a", "é" * 512)


def test_watch_recovers_from_a_dead_connection_and_a_version_that_is_too_old(api, rig, start, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", 1)
    monkeypatch.setattr(watch, "SILENCE_MARGIN", 0.1)
    api.is_mute = True
    start()
    eventually(lambda: ("WATCH", "pods") in api.requests)
    add_pod(api, "a")
    eventually(lambda: pods(rig) == {"a"})
    add_pod(api, "b")
    api.is_mute = False
    api.end_watches(forget=True)
    eventually(lambda: pods(rig) == {"a", "b"})


def test_missing_right_and_unknown_node_name_are_notices_with_the_fix(api, rig, start):
    api.refusals["pods"] = 403
    api.remove("nodes", NODE)
    start()
    eventually(lambda: len(notices(rig)) == 2)
    assert "list and watch pods" in str(notices(rig))
    assert "Correct --node-name" in str(notices(rig))
    api.refusals.clear()
    api.put(
        "nodes",
        {
            "metadata": {"name": NODE},
            "status": {"addresses": [{"type": "InternalIP", "address": "10.1.1.1"}]},
        },
    )
    eventually(lambda: not notices(rig))
    assert rig.node.snapshot().node_object.addresses == ("10.1.1.1",)


def test_labels_are_written_once_and_only_ours_are_removed(api, rig, start):
    link = start()
    for _ in range(3):
        link.set_labels({"ours/new": "2"}, ["ours/"])
        link.post_node_event("Why", "text", warning=False)
    eventually(lambda: len(api.items("events")) == 3)
    eventually(lambda: rig.node.snapshot().node_object.labels == {"ours/new": "2", "theirs": "1"})
    assert api.writes.count(("PATCH", "nodes")) == 1
    api.put("nodes", {"metadata": {"name": NODE}})
    eventually(lambda: api.items("nodes")[0]["metadata"].get("labels") == {"ours/new": "2"})


def test_the_gpu_operators_pause_label_reaches_nvmls_supervisor(api, rig, start):
    def label(value):
        labels = {"nvidia.com/gpu.deploy.device-plugin": value}
        api.put("nodes", {"metadata": {"name": NODE, "labels": labels}})

    rig.sysfs.nvidia("0000:f1:00.0", minor=0)
    start()
    label("paused-for-driver-upgrade")
    eventually(lambda: "the GPU Operator has paused" in str(notices(rig)))
    label("true")
    eventually(lambda: "paused" not in str(notices(rig)))
