import itertools
import threading

from hypothesis import given
from hypothesis import strategies as st

from device_plugin.model.device import Reading
from device_plugin.node.guard import Guard
from device_plugin.node.health import Verdicts

READINGS = {".": Reading(), "x": Reading(fault="broken"), "r": Reading(fault="in reset", grace=3)}


def verdicts(seconds):
    """One reading a second in; an X for each second of being unhealthy out."""
    judge = Verdicts().judge
    return "".join("X" if judge({"card": READINGS[each]}, now) else "." for now, each in enumerate(seconds))


def test_a_fault_counts_at_once_and_a_recovery_has_to_last():
    assert verdicts(".xx......") == ".XXXXX..."


def test_a_short_reset_is_no_fault_and_a_long_one_is():
    assert verdicts("rr.rr.rrrrr") == ".........XX"


def test_a_flapping_device_changes_the_list_only_a_few_times():
    assert len(list(itertools.groupby(verdicts("x...." * 60)))) <= 3


@given(st.text(".xr", max_size=200))
def test_whatever_came_before_a_well_device_is_back_within_the_promised_time(history):
    assert verdicts(history + "." * 27).endswith(".")


def test_a_hung_call_is_skipped_until_it_returns():
    release, calls = threading.Event(), []
    work = {"hung": lambda: calls.append(1) or release.wait(), "sound": lambda: True}
    guard = Guard(patience=0.3)
    assert [guard.run(work), guard.run(work)] == [{"sound": True}] * 2
    assert calls == [1]
    release.set()
