"""NVIDIA's driver stack on the host: procfs, NVML in child processes, and the toolkit's CDI specs."""
