"""The IMEX controller."""

import pytest
from click.testing import CliRunner

from device_plugin.cli import main
from device_plugin.cluster.client import connect
from device_plugin.dra.imex import Controller
from tests.dra.conftest import settle
from tests.dra.controller_load import add_node, measure
from tests.rig import eventually


@pytest.fixture
def start(api, rig):
    api.put("clusterroles", {"metadata": {"name": "role", "uid": "first"}})
    return lambda: rig.attach(Controller(connect(api.write_kubeconfig(rig.folder / "kubeconfig")), "role"))


def domains(api):
    selectors = (each["spec"].get("nodeSelector") for each in api.items("resourceslices"))
    terms = (each["nodeSelectorTerms"][0]["matchExpressions"] for each in selectors if each)
    return sorted(tuple(term["values"][0] for term in each) for each in terms)


def test_pools_follow_nodes_with_one_write_for_each_domain(api, start):
    agents = {"driver": "dra.numa", "nodeName": "a", "pool": {"name": "a"}}
    api.put("resourceslices", {"metadata": {"name": "of-an-agent"}, "spec": agents})
    # The names of the first three would collide if they were only joined or lower-cased.
    labels = {
        "a": ("x.1", "2"),
        "b": ("x", "1.2"),
        "c": ("X.1", "2"),
        "d": ("x.1", "2"),
        "e": ("x",),
        "f": ("x", ""),
    }
    for name, domain in labels.items():
        add_node(api, name, *domain)
    start()
    eventually(lambda: domains(api) == [("X.1", "2"), ("x", "1.2"), ("x.1", "2")])
    api.remove("nodes", "a")
    add_node(api, "b")
    eventually(lambda: domains(api) == [("X.1", "2"), ("x.1", "2")])
    settle()
    assert [method for method, _ in api.writes] == ["POST", "POST", "POST", "DELETE"]


def test_restart_deletes_nothing_while_nodes_cannot_be_listed(api, rig, start, caplog):
    add_node(api, "a", "x", "1")
    start()
    eventually(lambda: domains(api))
    rig.stop_agent()
    api.refusals["nodes"] = 403
    start()
    eventually(lambda: "manifests/imex.yaml" in caplog.text)
    settle()
    api.refusals.clear()
    settle()
    assert (len(api.writes), caplog.text.count("Cannot list and watch nodes")) == (1, 1)


def test_collected_slice_returns_with_the_reinstalled_owner(api, start):
    add_node(api, "a", "x", "1")
    start()
    (stored,) = eventually(lambda: api.items("resourceslices"))
    api.put("clusterroles", {"metadata": {"name": "role", "uid": "second"}})
    api.remove("resourceslices", stored["metadata"]["name"])
    eventually(
        lambda: (
            [s["metadata"]["ownerReferences"][0]["uid"] for s in api.items("resourceslices")] == ["second"]
        )
    )


def test_command_writes_one_slice_for_each_domain_of_many_nodes():
    assert measure(300)["writes"] == 18


def test_command_without_credentials_says_what_to_pass():
    done = CliRunner().invoke(main, ["controller"], env={"KUBERNETES_SERVICE_HOST": None})
    assert (done.exit_code, "pass --kubeconfig" in done.output) == (1, True)
