"""Readers: sysfs and procfs below one root, and the kubelet's own files."""
