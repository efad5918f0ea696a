"""Plain data that every other part shares: layers, geometry, arithmetic, ops and graphs."""

VERSION = "0.2.0"
