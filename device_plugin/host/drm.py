"""The DRM nodes of a GPU, which AMD's and Intel's drivers show in the same way."""

import os
from pathlib import Path

from device_plugin.host.files import list_numbers


def read_nodes(folder: Path | str) -> tuple[str, ...]:
    """Return the render node and then the card node. Without a render node, nothing can compute."""
    renders = [f"/dev/dri/renderD{number}" for number in list_numbers(f"{folder}/drm", "renderD")]
    cards = [f"/dev/dri/card{number}" for number in list_numbers(f"{folder}/drm", "card")]
    return (*renders, *cards) if renders else ()


def render_minor(nodes: tuple[str, ...]) -> int:
    return int(nodes[0].removeprefix("/dev/dri/renderD"))


def lost_node(folder: Path | str, nodes: tuple[str, ...]) -> str | None:
    """Say so if one of the nodes is no longer this GPU's."""
    for name in map(os.path.basename, nodes):
        if not os.path.exists(f"{folder}/drm/{name}"):
            return f"it is no longer {name}: its driver was unloaded or reloaded"
    return None
