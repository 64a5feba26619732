"""The one writer of the node's state: inventory, health, ledger and state file."""
