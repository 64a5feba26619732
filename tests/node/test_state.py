import contextlib
import errno
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from device_plugin.model.errors import Refusal, UserError
from device_plugin.model.holds import Pin
from device_plugin.node import state
from tests.rig import card, claim_of

# As the first release writes it. Every later release must open it.
VERSION_1 = (
    b'{"version":1,"crc32":3210474156,"state":{"claims":[{"uid":"a","namespace":"default","name":"a","'
    b'pods":[],"devices":[{"request":"r","name":"0000:18:00.0","key":"0000:18:00.0","replica":null,"ad'
    b'min":false}],"cpus":{},"nic_moves":[]}],"pins":[{"pod_uid":"p","container":"c","cpus":[2,3]}],"r'
    b'esources":["habana.ai/gaudi"],"boot_id":"b","memories":{"0000:3c:00.0":{"xid":48}}}}'
)
SAVED = state.State(
    claims=(claim_of("a", card("18")),),
    pins=(Pin(pod_uid="p", container="c", cpus=frozenset({2, 3})),),
    resources=frozenset({"habana.ai/gaudi"}),
    boot_id="b",
    memories={card("3c"): {"xid": 48}},
)


def test_the_first_format_opens_whole():
    assert state.decode(VERSION_1) == SAVED


@given(st.integers(0, len(VERSION_1) - 1), st.integers(1, 255), st.booleans())
def test_no_cut_or_flipped_byte_passes_for_other_state(position, flip, cut):
    data = bytearray(VERSION_1)
    data[position] ^= flip
    try:
        found = state.decode(bytes(data[:position] if cut else data))
    except (ValueError, UserError):
        found = SAVED
    assert found == SAVED


def test_a_newer_releases_state_is_left_untouched(rig):
    rig.paths.state_dir.mkdir(parents=True)
    path, text = rig.paths.state_dir / "state.json", json.dumps({"version": state.VERSION + 1, "new": 1})
    path.write_text(text)
    assert rig.spawn().wait(30) == 1
    assert "from a newer release" in rig.log()
    assert path.read_text() == text


def test_damage_is_reported(tmp_path, caplog):
    with contextlib.closing(state.StateFile(tmp_path)) as file:
        file.path.write_bytes(VERSION_1[:-9])
        assert file.load() is None
    assert "is damaged" in caplog.text


def test_on_a_full_disk_a_claim_is_refused_and_nothing_is_lost(rig):
    node = rig.start_node()
    node.prepare(claim_of("a", card("18")))
    rig.scanner.stop()
    (rig.paths.state_dir / ".state.json.draft").symlink_to("/dev/full")
    with pytest.raises(Refusal, match="No space left on device"):
        node.prepare(claim_of("b", card("3c")))
    assert list(node.snapshot().claims) == ["a"]
    assert any("No space left" in notice for notice in node.snapshot().notices)
    rig.stop_agent()
    assert list(rig.start_node().snapshot().claims) == ["a"]


def test_a_reboot_forgets_faults_and_keeps_claims(rig):
    rig.sysfs.write("proc/sys/kernel/random", boot_id="b")
    assert state.for_this_boot(SAVED, rig.paths) == SAVED
    rig.sysfs.write("proc/sys/kernel/random", boot_id="c")
    after = state.for_this_boot(SAVED, rig.paths)
    assert (after.memories, after.claims) == ({}, SAVED.claims)


def test_an_agent_that_has_stopped_writes_nothing_more(rig):
    stopped = rig.start_node()
    rig.stop_agent()
    rig.start_node().prepare(claim_of("new", card("18")))
    with pytest.raises(Refusal, match="the agent is stopping"):
        stopped.prepare(claim_of("late", card("3c")))
    rig.stop_agent()
    assert list(rig.start_node().snapshot().claims) == ["new"]


def test_a_change_that_cannot_be_saved_wakes_no_listener_again(rig, monkeypatch):
    def full(file, state):
        raise OSError(errno.ENOSPC, "No space left on device")

    node, wake = rig.start_node(), threading.Event()
    rig.scanner.stop()
    monkeypatch.setattr(state.StateFile, "save", full)
    for _ in range(2):  # The first failure is news, and becomes a notice.
        wake.clear()
        node.subscribe(wake)
        with pytest.raises(Refusal):
            node.prepare(claim_of("a", card("18")))
    assert not wake.is_set()
