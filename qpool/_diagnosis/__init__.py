"""Why the bytes differ on given data: `compare`, `explain` and `identify`."""
