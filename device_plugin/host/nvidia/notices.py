"""What the operator is told about NVIDIA's driver stack, and the labels for the node."""

from collections.abc import Iterable

from device_plugin.config.schema import Nvidia
from device_plugin.model.nvidia import DOMAIN_LABELS, Card

IMEX = "nvidia-caps-imex-channels"
NO_IMEX = (
    f"nvidia.imex is on, but /proc/devices has no line for {IMEX}, so no IMEX channel is offered. "
    "Load an NVIDIA driver that has IMEX (550 or later), or turn nvidia.imex off."
)


def nvml_away(reason: str) -> str:
    return (
        f"NVML is not loaded: {reason}. Until it is, NVLink, MIG and recovery from an Xid are not followed."
    )


def awaiting_reset(addresses: Iterable[str]) -> str:
    return (
        f"NVML is closed between short looks, so that it does not block the reset of {', '.join(addresses)}."
    )


def refused(address: str, reason: str) -> str:
    return f"NVML does not show the GPU {address}: {reason}. Check that the agent may open /dev/nvidia*."


def no_cdi(problem: str, config: Nvidia) -> str:
    start = f"Some NVIDIA GPUs have no CDI spec that fits the running driver, and {problem}."
    if config.device_list_strategy == "cdi":
        return f"{start} They are not offered. Install NVIDIA's container toolkit."
    return (
        f"{start} Their containers get device nodes and NVIDIA_VISIBLE_DEVICES, so the runtime must add the "
        "driver's libraries: install NVIDIA's container toolkit, or make nvidia the default runtime."
    )


def domain_labels(cards: Iterable[Card]) -> tuple[dict[str, str], str | None]:
    """Return the labels of the node's NVLink domain, or why it has none although its cards do."""
    cliques = sorted({card.clique for card in cards if card.clique})
    if len(cliques) > 1:
        names = ", ".join(f"{cluster}.{clique}" for cluster, clique in cliques)
        return {}, f"The GPUs are in different NVLink domains ({names}), so the node is labelled with none."
    if not cliques:
        return {}, None
    return dict(zip(DOMAIN_LABELS, map(str, cliques[0]), strict=True)), None
