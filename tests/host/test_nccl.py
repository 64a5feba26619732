import pytest

from device_plugin.model.errors import UserError
from tests.scanning import offers, scan

GPU, NIC, STORAGE = "000a:00:00.0", "0101:00:00.0", "0102:00:00.0"
XML = f"""<system version="1">
  <cpu numaid="1"><pci busid="ffff:ff:01.0"><pci busid="{GPU.upper()}"/><pci busid="{NIC}"/></pci></cpu>
</system>
"""
CONFIG = "topologyFile: /etc/topo.xml"


@pytest.fixture(autouse=True)
def cloud_vm(sysfs):
    sysfs.nvidia(GPU, minor=0)
    sysfs.nic(NIC, name="ib0", verbs=0)
    sysfs.nic(STORAGE, name="ib1", verbs=1)


def places(sysfs, config=""):
    found = offers(sysfs, config).values()
    return {o.device.address: (o.device.location.numa_node, o.device.location.switch) for o in found}


@pytest.mark.parametrize("text", [XML, "\ufeff" + XML.replace("\n", "\r\n")], ids=["clean", "bom-and-crlf"])
def test_the_file_supplies_switches_and_numa_nodes(sysfs, text):
    (sysfs.write("etc") / "topo.xml").write_bytes(text.encode())
    assert places(sysfs, CONFIG) == {GPU: (1, "ffff:ff:01.0"), NIC: (1, "ffff:ff:01.0")}


def test_the_default_file_is_found_through_an_absolute_link(sysfs):
    sysfs.write("run/nvidia-topologyd", **{"virtualTopology.xml": XML})
    (sysfs.write("var") / "run").symlink_to("/run")
    assert places(sysfs)[GPU] == (1, "ffff:ff:01.0")


def test_a_bad_default_file_is_only_a_notice(sysfs):
    sysfs.write("var/run/nvidia-topologyd", **{"virtualTopology.xml": "<"})
    found = scan(sysfs)
    assert len(found.offers) == 3
    assert "not XML" in found.notices[0]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param("<system>", "not XML", id="cut-short"),
        pytest.param("<system/>", "no <pci>", id="empty"),
        pytest.param(XML.replace("numaid", "id"), "numaid", id="no-node"),
        pytest.param(XML.replace(NIC, "eth0"), "busid", id="bad-address"),
        pytest.param(XML + " " * 2**20, "1 MiB", id="large"),
        pytest.param(XML.replace("</pci>", f'<pci busid="{NIC}">' * 99 + "</pci>" * 100), "nests", id="deep"),
    ],
)
def test_a_bad_file_in_the_config_is_refused(sysfs, text, problem):
    sysfs.write("etc", **{"topo.xml": text})
    with pytest.raises(UserError, match=problem):
        scan(sysfs, CONFIG)
