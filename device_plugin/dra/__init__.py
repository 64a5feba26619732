"""The DRA face: ResourceSlices, prepare and unprepare through CDI, and the IMEX controller."""
