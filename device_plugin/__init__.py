"""One Kubernetes node agent for accelerators, NICs and CPUs."""

__version__ = "0.1.0"
