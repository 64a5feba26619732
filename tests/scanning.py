"""Short ways for tests to look at a made-up host."""

from device_plugin.config.reader import parse
from device_plugin.host.scan import read_host
from device_plugin.node.inventory import inventory
from device_plugin.vendors import FAMILIES

A, B, C, D = (f"0000:{bus}:00.0" for bus in ("18", "28", "38", "48"))


def config_of(text=""):
    return parse(text.encode(), FAMILIES)


def scan(sysfs, config="", **options):
    settings = config_of(config)
    return inventory(read_host(sysfs.root, settings, **options), settings)


def offers(sysfs, config="", **options):
    """Return the offers by device key."""
    return {offer.device.key: offer for offer in scan(sysfs, config, **options).offers}


def resources(sysfs, config="", **options):
    return {key: offer.resource for key, offer in offers(sysfs, config, **options).items()}


def paths(grant):
    return {node.path for node in grant.nodes}


def look(sysfs, device, memory=None):
    return FAMILIES[device.family].health(read_host(sysfs.root, config_of()), device, memory or {})
