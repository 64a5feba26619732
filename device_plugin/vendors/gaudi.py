"""Intel Gaudi cards."""

import functools
import os
import re
from collections.abc import Mapping

from device_plugin.config.schema import Config
from device_plugin.host import pci
from device_plugin.host.files import below, list_numbers, read_int, read_text
from device_plugin.model.device import Device, Reading
from device_plugin.model.grant import Grant, Hook, Mount, Variable, plain_nodes
from device_plugin.model.host import Host, PciFunction

RIVALS = r"habana\.ai/.*|gaudi\.intel\.com|.*habana.*\.sock"
WATCHED: tuple[str, ...] = ("sys/class/accel", "sys/class/infiniband_verbs")

VENDOR = 0x1DA3
HOOK = "/usr/bin/habana-container-hook"
NETWORK_FILE = "/etc/habanalabs/gaudinet.json"
RESET_GRACE = 3.0  # Seconds. A reset that ends sooner is over before a new pod could start on the card.

_OTHER_PRODUCTS = {0x0001: "goya", 0x0020: "greco", 0x0030: "greco"}
_PCIE_BOARD = re.compile(r"HL.?(288|338)|PCIE", re.IGNORECASE)
# From Gaudi2 on, the driver resets a card each time a process lets go of it.
_WELL = ("operational", "in reset after device release")


def discover(host: Host, config: Config, function: PciFunction) -> tuple[Device, ...]:
    if function.vendor != VENDOR and function.driver != "habanalabs":
        return ()
    index, folder = _index_and_folder(host, function)
    model = read_text(f"{folder}/device_type") or "Gaudi"
    module = read_int(f"{folder}/module_id")
    attributes: dict[str, int | str | bool] = {}
    nodes, groups, island = [], {}, None
    if index is not None:
        attributes["index"] = index
        nodes = [f"/dev/accel/accel{index}", f"/dev/accel/accel_controlD{index}"]
        verbs = list_numbers(f"{function.path}/infiniband_verbs", "uverbs")
        nodes += [f"/dev/infiniband/uverbs{number}" for number in verbs]
    if module is not None:
        attributes["module"] = module
        groups = {size: _modules(module, size) for size in (2, 4)}
        if _PCIE_BOARD.search(model):  # Its two groups of four have no link between them.
            island = groups[4]
    device = Device(
        id=function.address,
        family="gaudi",
        kind="gaudi",
        location=function.location,
        model=model,
        pci_id=function.pci_id,
        driver=function.driver,
        resource=f"habana.ai/{_OTHER_PRODUCTS.get(function.device or 0, 'gaudi')}",
        unusable=None if nodes else pci.driver_problem(function.driver, "habanalabs"),
        nodes=tuple(nodes),
        attributes=attributes,
        island=island,
        groups=groups,
    )
    return (device,)


def health(host: Host, device: Device, memory: Mapping[str, int | str]) -> Reading:
    """Never opens the card's node: closing it would reset the card."""
    name = f"accel{device.attributes['index']}"
    folder = pci.folder_of(host.root, device.address)
    if os.path.exists(f"{folder}/accel/{name}"):
        status = read_text(f"{folder}/status") or read_text(f"{folder}/accel/{name}/device/status")
    else:
        folder = f"{_accel_class(host)}/{name}/device"
        status = read_text(f"{folder}/status")
        # Checked second, so that a status from another card is never believed.
        if (read_text(f"{folder}/pci_addr") or "").lower() != device.address:
            return Reading(fault=f"it is no longer {name}: its driver was unloaded or reloaded")
    if not status:
        return Reading(fault="its status cannot be read")
    if status.lower() in _WELL:
        return Reading()
    grace = RESET_GRACE if status.lower() == "in reset" else 0
    return Reading(fault=f"its status is {status[:80]!r}", grace=grace)


def grant(host: Host, config: Config, device: Device, resource: str) -> Grant:
    index = int(device.attributes["index"])
    hooks, mounts = _vendor_files(host)
    return Grant(
        order=index,
        nodes=plain_nodes(*device.nodes),
        variables=(
            Variable("HABANA_VISIBLE_DEVICES", str(index)),
            Variable("HABANA_VISIBLE_MODULES", str(device.attributes.get("module", ""))),
            Variable("HL_VISIBLE_DEVICES", device.nodes[0]),
        ),
        hooks=hooks,
        mounts=mounts,
    )


def _modules(module: int, size: int) -> str:
    first = module - module % size
    return f"modules-{first}-{first + size - 1}"


def _index_and_folder(host: Host, function: PciFunction) -> tuple[int | None, str]:
    """Return the N of the card's accelN, and the folder that has its attributes."""
    own = list_numbers(f"{function.path}/accel", "accel")
    if own and os.path.exists(f"{function.path}/module_id"):
        return own[0], str(function.path)
    # Older kernels keep the card among the virtual devices, where only `pci_addr` says which it is.
    index = own[0] if own else _indexes_by_address(host).get(function.address)
    return index, str(function.path) if index is None else f"{_accel_class(host)}/accel{index}/device"


def _accel_class(host: Host) -> str:
    folder = f"{host.root}/sys/class/accel"
    return folder if os.path.exists(folder) else f"{host.root}/sys/devices/virtual/accel"


@functools.lru_cache(maxsize=1)
def _indexes_by_address(host: Host) -> dict[str, int]:
    folder = _accel_class(host)
    return {
        (read_text(f"{folder}/accel{index}/device/pci_addr") or "").lower(): index
        for index in list_numbers(folder, "accel")
    }


@functools.lru_cache(maxsize=1)
def _vendor_files(host: Host) -> tuple[tuple[Hook, ...], tuple[Mount, ...]]:
    """The hook gives a container its cards' scale-out ports, and the file has their addresses."""
    search_path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    hook = Hook("createRuntime", HOOK, (os.path.basename(HOOK), "createRuntime"), (search_path,))
    return (
        (hook,) if os.path.isfile(below(host.root, HOOK)) else (),
        (Mount(NETWORK_FILE, NETWORK_FILE),) if os.path.isfile(below(host.root, NETWORK_FILE)) else (),
    )
