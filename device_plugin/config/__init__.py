"""The typed config: `schema` says what it may hold, and `reader` turns a file into it."""
