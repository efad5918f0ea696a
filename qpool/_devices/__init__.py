"""Tools for a device that qpool does not know: golden vectors, and `identify`."""
