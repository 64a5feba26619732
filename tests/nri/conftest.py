import pytest

from tests.nri.rig import NriRig


@pytest.fixture
def nri():
    """Call it with the `cpu` section of the config. It returns a connected `NriRig`."""
    rigs = []

    def start(cpu=None, **options):
        rigs.append(NriRig(cpu, **options))
        rigs[-1].start()
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.__exit__()
