"""A device as a runtime: what its outputs show, and what follows from that."""
