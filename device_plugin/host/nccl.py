"""Reads NCCL's topology XML, in which cloud providers publish the PCIe switches that their VMs hide."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from device_plugin.config.schema import normal_address
from device_plugin.host.files import MAX_BYTES, below
from device_plugin.model.cpus import NumaNode
from device_plugin.model.errors import UserError
from device_plugin.model.host import PciFunction

DEFAULT_FILE = "/var/run/nvidia-topologyd/virtualTopology.xml"  # NCCL reads it unasked, too.
MAX_DEPTH = 16


class Place(msgspec.Struct, frozen=True):
    numa_node: int
    switches: tuple[str, ...]


def read_places(root: Path, host_path: str) -> dict[str, Place]:
    """Return the place of each PCI address in the file."""
    from xml.etree import ElementTree  # Few hosts need it.

    def refuse(problem: object) -> UserError:
        return UserError(
            f"cannot use the topology file {host_path}: {problem}. "
            "Set topologyFile to the host's path of the provider's NCCL XML, or remove the key."
        )

    places = {}
    try:
        with below(root, host_path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise refuse("it is larger than the limit of 1 MiB")
        cpus = ElementTree.fromstring(data).findall("cpu")
        todo = [(cpu, Place(int(cpu.attrib["numaid"]), ())) for cpu in cpus]
        while todo:
            parent, place = todo.pop()
            if len(place.switches) > MAX_DEPTH:
                raise refuse(f"it nests more than {MAX_DEPTH} switches")
            for element in parent.findall("pci"):
                address = normal_address(element.attrib["busid"])
                places[address] = place
                todo.append((element, Place(place.numa_node, (*place.switches, address))))
    except OSError as error:
        raise refuse(error.strerror) from error
    except KeyError as error:
        raise refuse(f"an element lacks the attribute {error}") from error
    except (ElementTree.ParseError, LookupError) as error:
        raise refuse(f"it is not XML ({error})") from error
    except ValueError as error:
        raise refuse("a numaid is not a number, or a busid is not a PCI address") from error
    if not places:
        raise refuse("it has no <pci> element inside a <cpu>")
    return places


def relocate(
    function: PciFunction, places: Mapping[str, Place], nodes: Mapping[int, NumaNode]
) -> PciFunction:
    """The file wins over sysfs, where Hyper-V reports node 0 for a device that it did not place."""
    place = places.get(function.address) or places.get(function.physical_function or "")
    if place is None:
        return function
    location = msgspec.structs.replace(
        function.location, switches=place.switches or function.location.switches
    )
    if (node := nodes.get(place.numa_node)) and node.cpus:
        location = msgspec.structs.replace(location, numa_node=node.id, socket=node.socket)
    return msgspec.structs.replace(function, location=location)
