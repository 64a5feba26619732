"""The pure, exact choice of devices and CPUs."""
