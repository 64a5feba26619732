"""The API server, and the only importer of its client."""
