"""One target per parser. Each takes any bytes, and raises only if the parser did something wrong."""

import contextlib
import gzip
import json
import os
import shutil
import zlib

import msgspec

from device_plugin.config import reader
from device_plugin.config.schema import Config
from device_plugin.dra import specs
from device_plugin.host import archive, checkpoint, nccl
from device_plugin.host.scan import read_host
from device_plugin.model.cpus import MAX_CPUS, format_list, parse_list
from device_plugin.model.errors import UserError
from device_plugin.model.holds import Claim, ClaimedDevice, Pin
from device_plugin.node import inventory, state
from device_plugin.node.catalogue import Catalogue
from device_plugin.node.ledger import Ledger
from device_plugin.nri import frames
from device_plugin.simulate.hosts import write_host
from device_plugin.vendors import FAMILIES
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api

CARD = "0000:18:00.0"
CLAIM = Claim(
    uid="a",
    namespace="default",
    name="a",
    devices=(ClaimedDevice(request="r", name="card", key=CARD),),
    cpus={"r": frozenset({2})},
)


class Target:
    seeds = ()  # Inputs that the parser accepts.

    def __init__(self, folder):
        self.folder = folder

    def run(self, data):
        """Return whether the parser accepted it."""
        raise NotImplementedError


class OnHost(Target):
    """Also puts what was parsed to use, on a host with every family."""

    def __init__(self, folder):
        self.root = write_host("mixed", folder).root
        self.host = read_host(self.root, Config())
        self.inventory = inventory.inventory(self.host, Config())

    def ledger(self, saved):
        ledger = Ledger(Config(), saved)
        ledger.set_inventory(self.inventory)
        return ledger


def _send_lists(ledger):
    for lines in ledger.snapshot().listings.values():
        for line in lines:
            api.Device(ID=line.id).topology.nodes.add(ID=line.numa_node)


class Frames(Target):
    """Where the bytes are cut makes no difference. The first byte is the size of the pieces."""

    seeds = tuple(
        b"\3" + b"".join(frames.encode(frames.Message(channel, 1, channel, b"payload"), size))
        for channel, size in ((1, 4), (2, 4096))
    )

    def run(self, data):
        size, stream = max(data[:1] + b"\1"), data[1:]
        whole = self._parse([stream])
        assert self._parse(stream[at : at + size] for at in range(0, len(stream), size)) == whole
        for message in whole or ():
            assert self._parse(frames.encode(message)) == [message]
        return bool(whole)

    def _parse(self, pieces):
        parser = frames.Parser()
        try:
            return [message for piece in pieces for message in parser.feed(piece)]
        except frames.ProtocolError:
            return None


class CpuList(Target):
    seeds = (b"0-7,16\n", b"3", b" 8 - 9, 0-8191")

    def run(self, data):
        try:
            cpus = parse_list(data.decode(errors="replace"))
        except ValueError:
            return False
        assert all(0 <= cpu < MAX_CPUS for cpu in cpus)
        assert parse_list(format_list(cpus)) == cpus
        return True


class HostFile(OnHost):
    """The first two bytes choose a file of sysfs or procfs, and the rest replaces it."""

    def __init__(self, folder):
        super().__init__(folder)
        found = (path for top in ("sys", "proc") for path in (self.root / top).rglob("*"))
        self.files = sorted(path for path in found if path.is_file())
        one_of_each_name = {path.name: path for path in self.files}
        self.seeds = [self.input(path, path.read_bytes()) for path in one_of_each_name.values()]
        self._cards = self._offered_cards(self.inventory)

    def input(self, path, content):
        return self.files.index(path).to_bytes(2) + content

    def run(self, data):
        path = self.files[int.from_bytes(data[:2]) % len(self.files)]
        before = path.read_bytes()
        path.write_bytes(data[2:])
        try:
            found = self._scan()
        finally:
            path.write_bytes(before)
        assert len(self._cards - self._offered_cards(found)) <= 1, f"{path} took out several cards"
        return True

    def _scan(self):
        host, config = read_host(self.root, Config()), Config()
        # Not through the agent's discovery, which would hide a family's exception in the log.
        devices = [
            device
            for function in host.functions
            for family in FAMILIES.values()
            for device in family.discover(host, config, function)
        ]
        found = inventory.build(host, config, devices)
        for offer in found.offers:
            with contextlib.suppress(OSError):
                FAMILIES[offer.device.family].health(host, offer.device, {})
        ledger = Ledger(config, state.State())
        ledger.set_inventory(found)
        _send_lists(ledger)
        for resource, pool in ledger.catalogue.pools.items():
            assert len(ledger.catalogue.layout.choose(resource, 1, set(pool), set())) == 1
        msgspec.json.decode(msgspec.json.encode(state.State(devices=found.devices)), type=state.State)
        return found

    def _offered_cards(self, found):
        return {offer.device.address for offer in found.offers if offer.device.family != "nic"}


def _checkpoint_of(id):
    answer = api.ContainerAllocateResponse(envs={"HABANA_VISIBLE_DEVICES": "1"})
    answer.devices.add(container_path="/dev/accel/accel1")
    entry = {"PodUID": "p", "ContainerName": "c", "ResourceName": "habana.ai/gaudi"}
    entry |= {"DeviceIDs": {"0": [id]}, "AllocResp": answer.SerializeToString()}
    data = {"PodDeviceEntries": [entry], "RegisteredDevices": {"habana.ai/gaudi": [id]}}
    return msgspec.json.encode({"Data": data, "Checksum": 1})


class Checkpoint(OnHost):
    seeds = (_checkpoint_of(CARD), _checkpoint_of("another-plugins-id"))

    def run(self, data):
        try:
            found = checkpoint.parse(data)
        except checkpoint.DamagedCheckpoint:
            return False
        ledger = self.ledger(state.State())
        ledger.kubelet.load(found, (1, 1, 1), ledger.catalogue, 0)
        _send_lists(ledger)
        return True


class StateFile(OnHost):
    """The input is tried as a whole file, and as the content of one with the right checksum."""

    def __init__(self, folder):
        super().__init__(folder)
        ledger = self.ledger(state.State())
        ledger.kubelet.load(checkpoint.parse(Checkpoint.seeds[1]), (1, 1, 1), ledger.catalogue, 0)
        saved = state.State(
            claims=(CLAIM,),
            pins=(Pin(pod_uid="p", container="c", cpus=frozenset({3})),),
            records=tuple(ledger.kubelet.records),
            devices=self.inventory.devices[:1],
            memories={CARD: {"xid": 48}},
        )
        body = msgspec.json.encode(saved)
        self.seeds = (body, self._wrap(body))

    def run(self, data):
        accepted = False
        for content in (data, self._wrap(data)):
            try:
                saved = state.decode(content)
            except (ValueError, UserError):
                continue
            _send_lists(self.ledger(saved))
            accepted = True
        return accepted

    def _wrap(self, body):
        return b'{"version":1,"crc32":%d,"state":%s}' % (zlib.crc32(body), body)


class ConfigFile(OnHost):
    seeds = (
        b"api: auto\nplacement: spread\ncordon: [0000:18:00.0]\ncpu:\n  enabled: true\n  reserved: 0-1\n",
        b"pools:\n- &a {resource: amd.com/gpu, family: amd, replicas: 2}\nignoreFamilies: intel\n",
        b'{"cpu": {"source": "claims", "groupBy": "socket"}, "topologyFile": null}',
    )

    def run(self, data):
        try:
            config = reader.parse(data, FAMILIES)
            Catalogue(inventory.inventory(self.host, config))
        except UserError:
            return False
        return True


class NcclXml(Target):
    seeds = (
        b'<?xml version="1.0" encoding="utf-8"?><system><cpu numaid="0"><pci busid="ffff:ff:01.0">'
        b'<pci busid="0000:18:00.0"/></pci></cpu></system>',
    )

    def run(self, data):
        (self.folder / "topology.xml").write_bytes(data)
        try:
            return bool(nccl.read_places(self.folder, "/topology.xml"))
        except UserError:
            return False


class Archive(Target):
    """Nothing is written beside the folder, and no link leads out of it."""

    _packed = archive.pack(
        {"sys/a/file": b"1\n", "sys/b": None, "sys/b/up": archive.Link("../a"), "dev": archive.Link("/..")}
    )
    seeds = (_packed, gzip.decompress(_packed).rstrip(b"\0") + bytes(1024))

    def run(self, data):
        file, root = self.folder / "archive", self.folder / "outer/root"
        file.write_bytes(self._with_checksums(data))
        root.mkdir(parents=True)
        try:
            archive.unpack(file, root)
            accepted = True
        except UserError:
            accepted = False
        assert (sorted(os.listdir(self.folder)), os.listdir(root.parent)) == (["archive", "outer"], ["root"])
        for path in root.rglob("*"):
            assert os.path.commonpath([root, os.path.realpath(path)]) == str(root), f"{path} leads out"
        shutil.rmtree(root)
        return accepted

    def _with_checksums(self, data):
        """Otherwise hardly any changed header would get past tarfile."""
        blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
        for block in blocks:
            if block[257:262] == b"ustar":
                block[148:156] = b" " * 8
                block[148:155] = b"%06o\0" % sum(block)
        return b"".join(blocks)


class CdiSpec(OnHost):
    seeds = (json.dumps(json.loads(specs.render(CLAIM, {}, None))).encode(),)

    def run(self, data):
        specs.path_of(self.root, CLAIM.uid).write_bytes(data)
        claims = tuple(specs.recover_claims(self.root))
        assert {claim.uid for claim in claims} <= {CLAIM.uid}
        _send_lists(self.ledger(state.State(claims=claims)))
        return bool(claims)


TARGETS = {
    "frames": Frames,
    "cpu-list": CpuList,
    "host-file": HostFile,
    "checkpoint": Checkpoint,
    "state": StateFile,
    "config": ConfigFile,
    "nccl-xml": NcclXml,
    "archive": Archive,
    "cdi-spec": CdiSpec,
}
