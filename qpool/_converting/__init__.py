"""A layer as a model converter hands it to a runtime."""
