"""Inputs that once broke a parser."""

import pytest

from device_plugin.simulate.hosts import write_host
from tests.scanning import look, offers

ENDLESS = "9" * 5000  # Python's int() refuses more than 4,300 digits.


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("sys/devices/system/node/node1/distance", ENDLESS),
        ("sys/devices/virtual/kfd/kfd/topology/nodes/*/properties", f"cpu_cores_count {ENDLESS}"),
        ("sys/bus/pci/devices/*/ras/gfx_err_count", f"ue: {ENDLESS}"),
    ],
    ids=["distance", "kfd-property", "error-count"],
)
def test_an_endless_number_in_sysfs_takes_out_no_card(tmp_path, pattern, line):
    sysfs = write_host("amd", tmp_path)
    before = offers(sysfs)
    file = max(tmp_path.glob(pattern))
    file.write_text(f"{line}\n{file.read_text()}")
    after = offers(sysfs)
    assert after.keys() == before.keys()
    assert [look(sysfs, offer.device).fault for offer in after.values()] == [None] * len(before)
