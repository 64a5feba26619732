"""`capture`, and reading archives as a host root."""

import gzip
import io
import os
import random
import re
import tarfile
import tempfile
import threading
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from device_plugin.config.schema import Config
from device_plugin.host import archive
from device_plugin.model.errors import UserError
from device_plugin.model.nvidia import Card, NvidiaReport
from device_plugin.simulate.hosts import HOSTS, write_host
from device_plugin.status import capture
from device_plugin.status.capture.redaction import redact
from device_plugin.vendors import gaudi
from tests.operating.commands import run, run_json

IDENTIFIER = re.compile(r"GPU-[-0-9a-f]{36}|hive-[0-9a-f]+|(?:[0-9a-f]{2}:){5}[0-9a-f]{2}")
POOLS = "pools: [{resource: a.b/vf, family: nic, virtualFunctions: true}]"


def renamed(text):
    """Number the identifiers, so that texts are equal if one is the other consistently renamed."""
    numbers = {}
    return IDENTIFIER.sub(lambda match: f"#{numbers.setdefault(match[0], len(numbers))}", text)


def captured(folder):
    assert run(folder, "capture", "-o", folder / "c.tgz").exit_code == 0
    return folder / "c.tgz"


def assert_same_answers(folder, *commands):
    file = captured(folder)
    for command in (["topology"], *commands):
        live, replayed = (run(folder, *command, "-o", "json", *flag) for flag in ([], ["--host-root", file]))
        assert renamed(replayed.output) == renamed(live.output)


@pytest.mark.parametrize("name", HOSTS)
def test_capture_answers_as_its_host_does_even_with_another_config(tmp_path, name):
    write_host(name, tmp_path / "host")
    (tmp_path / "pools.yaml").write_text(POOLS)
    resources = sorted({each["resource"] for each in run_json(tmp_path, "topology")["devices"]} - {None})
    plan = ["plan", "cpu=2", *(f"{resource}=1" for resource in resources)]
    assert_same_answers(tmp_path, plan, ["topology", "--config", tmp_path / "pools.yaml"])


@settings(max_examples=5)
@given(st.sampled_from(["reference", "amd", "mixed"]), st.integers())
def test_capture_of_a_damaged_host_answers_as_that_host_does(name, seed):
    with tempfile.TemporaryDirectory() as folder:
        root = write_host(name, Path(folder, "host")).root
        leaves = [path for path in sorted(root.glob("sys/**/*")) if path.is_symlink() or path.is_file()]
        for path in random.Random(seed).sample(leaves, 40):
            path.unlink()
        assert_same_answers(Path(folder))


def test_capture_has_health_files_and_nothing_that_was_not_read(sysfs, tmp_path):
    folder = sysfs.gaudi("0000:18:00.0", index=0, module=0)
    sysfs.write(folder, eeprom="secret")
    sysfs.write("etc", shadow="secret")
    os.mkfifo(folder / "hard_reset")  # Opening it would hang.
    content = gzip.decompress(captured(tmp_path).read_bytes())
    assert b"Operational" in content
    assert b"secret" not in content


def test_card_that_hangs_does_not_stop_the_capture(sysfs, tmp_path, monkeypatch):
    sysfs.gaudi("0000:18:00.0", index=0, module=0)
    release = threading.Event()
    monkeypatch.setattr(gaudi, "health", lambda *_: release.wait())
    monkeypatch.setattr(capture, "HEALTH_SECONDS", 0.01)
    try:
        assert_same_answers(tmp_path)
    finally:
        release.set()


def test_nvml_report_is_saved_under_the_same_aliases(sysfs, tmp_path):
    uuid = "GPU-8f6c0d1e-aaaa-bbbb-cccc-0123456789ab"
    sysfs.nvidia("0000:18:00.0", minor=0, uuid=uuid)
    report = NvidiaReport(cards={"0000:18:00.0": Card(uuid=uuid, links={"0000:19:00.0": 4})})
    (tmp_path / "c.tgz").write_bytes(capture.capture(sysfs.root, Config(), report))
    (tmp_path / "out").mkdir()
    root = archive.unpack(tmp_path / "c.tgz", tmp_path / "out")
    card = archive.saved_nvidia(root).cards["0000:18:00.0"]
    assert card.uuid != uuid
    assert card.uuid in (root / "proc/driver/nvidia/gpus/0000:18:00.0/information").read_text()
    assert msgspec.structs.replace(card, uuid=uuid) == report.cards["0000:18:00.0"]


@pytest.mark.parametrize(
    ("name", "content", "secret"),
    [
        ("net/eth0/address", "b8:59:9f:c1:22:33", "c1:22:33"),
        ("net/ib0/address", "00:00:10:49:fe:80:00:00:00:00:00:00:b8:59:9f:03:00:c1:22:33", "c1:22:33"),
        ("net/enxb8599fc12233/mtu", "1500", "c12233"),
        ("mlx5_0/node_guid", "b859:9f03:00c1:2233", "00c1"),
        ("card/serial_number", "PCB052715-0071", "052715"),
        ("gpus/information", "GPU PDI: \t 0x5e1f9a7c\nSerial Number: 5e1f9a7c", "5e1f9a7c"),
        ("nodes/2/properties", "hive_id 998877665544\nunique_id 1998877665544", "998877"),
        ("proc/1/net/route", "eth0\t0014A8C0\t0114A8C0\t0003\t0\t0\t0\t00FFFFFF", "14A8C0"),
        ("proc/1/net/if_inet6", "20010db8000000000000000000c12233 02 40 00 80 eth0", "c12233"),
    ],
)
def test_identifiers_are_replaced(name, content, secret):
    assert secret not in str(redact({name: content.encode(), "link": archive.Link(name)}))


def member(name, kind=tarfile.REGTYPE, link="", data=b""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.size = kind, link, len(data)
    return info, io.BytesIO(data)


def unpacked(folder, *members, mode="w:gz"):
    with tarfile.open(folder / "a.tar", mode) as tar:
        for each in members:
            tar.addfile(*each)
    (folder / "deep/out").mkdir(parents=True)
    return archive.unpack(folder / "a.tar", folder / "deep/out")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("top", ["", "./", "machine/"])
def test_any_compression_is_read_with_or_without_a_top_folder(tmp_path, mode, top):
    files = member(f"{top}sys/a/file", data=b"1"), member(f"{top}sys/link", tarfile.SYMTYPE, "/sys/a")
    assert (unpacked(tmp_path, *files, mode=mode) / "sys/link/file").read_text() == "1"


PATHS = st.lists(st.sampled_from(["a", "b", "sys", "..", ".", ""]), min_size=1, max_size=4).map("/".join)
KINDS = st.sampled_from(
    [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(PATHS, KINDS, PATHS), max_size=5))
def test_no_name_or_link_leaves_the_folder(members):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        try:
            unpacked(folder, *(member(*each) for each in members))
        except UserError as error:
            assert "cannot unpack" in str(error)  # noqa: PT017
        assert sorted(os.listdir(folder)) + os.listdir(folder / "deep") == ["a.tar", "deep", "out"]
        for parent, folders, files in os.walk(folder / "deep/out"):
            for path in (Path(parent, each) for each in folders + files):
                assert Path(os.path.realpath(path)).is_relative_to(folder / "deep/out")
                assert not path.is_fifo()


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ([member("sys/big", data=bytes(40_000))], "more than the limit"),
        ([member("a", data=bytes(9000)), *(member(n, tarfile.LNKTYPE, "a") for n in "bcd")], "more than the"),
        ([member(f"sys/{number}") for number in range(11)], "10 members"),
        ([member("x" * 3000)], "header is past the limit"),
        ([member("a/" * 41)], "folders deep"),
        ([member("sys", tarfile.SYMTYPE, "a"), member("sys/file")], "inside a link"),
    ],
)
def test_archive_past_a_limit_is_refused(tmp_path, monkeypatch, members, problem):
    monkeypatch.setattr(archive, "MAX_BYTES", 30_000)
    monkeypatch.setattr(archive, "MAX_MEMBERS", 10)
    with pytest.raises(UserError, match=problem):
        unpacked(tmp_path, *members)


def test_library_in_an_archive_is_never_unpacked(tmp_path):
    root = unpacked(tmp_path, member("sys/a"), member("usr/lib64/libnvidia-ml.so.1", data=b"code"))
    assert os.listdir(root / "usr/lib64") == []


@pytest.mark.parametrize("data", [b"", b"text", gzip.compress(bytes(range(256)) * 9)[:-20], b"BZh9 damaged"])
def test_file_that_is_no_archive_gets_a_clear_error(tmp_path, data):
    (tmp_path / "bad").write_bytes(data)
    result = run(tmp_path, "topology", "--host-root", tmp_path / "bad")
    assert result.exit_code == 1
    assert "cannot unpack" in result.stderr


def test_capture_goes_to_standard_output_or_says_why_it_cannot_be_written(sysfs, tmp_path):
    assert run(tmp_path, "capture", "-o", "-").stdout_bytes == captured(tmp_path).read_bytes()
    assert "cannot write" in run(tmp_path, "capture", "-o", tmp_path / "missing/c.tgz").stderr
