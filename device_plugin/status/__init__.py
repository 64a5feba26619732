"""The operator's face: the report on status.sock, Events and labels, `doctor` and `capture`."""
