"""The container runtime's NRI: exclusive CPUs, merged variables and NIC moves."""
