"""The config file, as it changes."""

from pathlib import Path

from device_plugin.config.schema import Config
from device_plugin.vendors import FAMILIES


class ConfigFile:
    """Raises UserError for a file that cannot be read or is wrong."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._taken = self._seen = self._read()
        self.current = self._parse(self._taken)

    def reread(self) -> Config:
        """An edit counts once it is seen twice, since a half-written file can be a valid config too."""
        data = self._read()
        settled, self._seen = data == self._seen, data
        if settled and data != self._taken:
            self.current, self._taken = self._parse(data), data
        return self.current

    def _read(self) -> bytes:
        if self.path is None:
            return b""
        from device_plugin.config import reader  # An agent with no config never loads YAML.

        return reader.read_bytes(self.path)

    def _parse(self, data: bytes) -> Config:
        if not data:
            return Config()
        from device_plugin.config import reader

        return reader.parse(data, FAMILIES, self.path)
