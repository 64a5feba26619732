"""Device families. Each module here is one, behind the protocol in `family`."""

import importlib
import pkgutil

from device_plugin.vendors.family import Family

FAMILIES: dict[str, Family] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if module.name != "family"
}
