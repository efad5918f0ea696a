"""Every pooling layer of a model, on every target."""
