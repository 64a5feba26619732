"""What is measured, and the HTTP port that serves it beside the probes."""

from device_plugin.metrics.server import Metrics

__all__ = ["Metrics"]
