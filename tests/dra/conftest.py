import time

import pytest

from device_plugin.cluster import watch
from device_plugin.dra import face, offering, tracker
from device_plugin.simulate.sysfs import Sysfs
from tests.dra.api_server import ApiServer
from tests.dra.driver import Driver


def settle():
    """Give the loops, whose pauses are short here, many turns in which to do something wrong."""
    time.sleep(0.3)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch, caplog):
    monkeypatch.setattr(watch, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(watch, "LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(offering, "FIRST_RECHECK", 0.05)
    monkeypatch.setattr(tracker, "PERIOD", 0.02)
    monkeypatch.setattr(face, "PERIOD", 0.05)
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
def api():
    with ApiServer() as server:
        yield server


@pytest.fixture
def driver(api, rig):
    """On the reference host, and not started yet."""
    return Driver(rig, api)


@pytest.fixture
def host(rig):
    return Sysfs(rig.paths.host_root)
