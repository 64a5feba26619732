"""The made-up host of `serve --simulate`."""

import shutil
from pathlib import Path

from device_plugin.host import files
from device_plugin.model.errors import UserError
from device_plugin.simulate.hosts import write_host


def keep_host(name: str, root: Path) -> None:
    """Write the host unless it is there, so that a card that was broken by hand stays so over a restart."""
    marker = root / "host"
    if files.read_text(marker) == name:
        return
    try:
        shutil.rmtree(root, ignore_errors=True)
        write_host(name, root, real_cpus=True)
        marker.write_text(f"{name}\n")
    except OSError as error:
        raise UserError(
            f"cannot write the made-up host to {root}: {error.strerror}. Free that disk."
        ) from error
