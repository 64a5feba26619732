import pytest
from hypothesis import settings

from device_plugin.simulate.sysfs import Sysfs
from tests.rig import Rig

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture
def sysfs(tmp_path):
    """A made-up host with two NUMA nodes and no devices yet."""
    host = Sysfs(tmp_path / "host")
    host.cpus(nodes=2, cores_per_node=2)
    return host


@pytest.fixture
def rig():
    """The reference host, with an agent that is not started yet."""
    with Rig() as rig:
        yield rig
