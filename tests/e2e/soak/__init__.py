"""The parts of the soak test: the pods that come and go, the faults, and the witness."""
