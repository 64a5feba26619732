"""Which CPUs may be given away, and which are."""

from collections.abc import Iterable

import msgspec

from device_plugin.config.schema import Config
from device_plugin.model.cpus import parse_list
from device_plugin.model.holds import Claim, Pin
from device_plugin.model.inventory import Inventory

TURN_NRI_ON = (
    "In containerd's config, "
    'set disable = false under [plugins."io.containerd.nri.v1.nri"], or correct --nri-socket'
)
NO_NRI = f"NRI is not connected, so nothing could pin the CPUs. {TURN_NRI_ON}"
STATIC_POLICY = (
    "the kubelet's static CPU manager assigns CPUs too. Set cpuManagerPolicy: none in the kubelet's config, "
    "or cpu.enabled: false in ours"
)
DISABLED = "exclusive CPUs are off. Set cpu.enabled: true"


class CpuView(msgspec.Struct, frozen=True, kw_only=True):
    blocker: str | None = DISABLED  # Why no CPU is offered.
    online: frozenset[int] = frozenset()
    reserved: frozenset[int] = frozenset()
    exclusive: frozenset[int] = frozenset()

    @property
    def offered(self) -> frozenset[int]:
        """Held or not."""
        return frozenset() if self.blocker else self.online - self.reserved

    @property
    def shared(self) -> frozenset[int]:
        """What every container without CPUs of its own runs on. Not empty, even if those all go offline."""
        return self.online - self.exclusive or self.reserved


def reserved_cpus(
    inventory: Inventory, config: Config, kubelet_reserved: frozenset[int] | None = None
) -> frozenset[int]:
    """Never empty, because the runtime reads an empty shared cpuset as no limit."""
    online = frozenset(cpu.id for cpu in inventory.cpus)
    if config.cpu.reserved is not None:
        reserved = parse_list(config.cpu.reserved)
    elif kubelet_reserved:
        reserved = kubelet_reserved
    else:
        first_cores = {cpu.numa_node: cpu.core for cpu in sorted(inventory.cpus, key=lambda cpu: -cpu.id)}
        reserved = frozenset(cpu.id for cpu in inventory.cpus if cpu.core == first_cores[cpu.numa_node])
    return reserved & online or frozenset(sorted(online)[:1])


def exclusive_cpus(claims: Iterable[Claim], pins: Iterable[Pin]) -> frozenset[int]:
    claimed = (cpus for claim in claims for cpus in claim.cpus.values())
    return frozenset().union(*claimed, *(pin.cpus for pin in pins))
