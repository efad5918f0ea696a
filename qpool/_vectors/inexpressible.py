"""How a writer of models refuses a layer."""


class Inexpressible(Exception):
    """The format has no operator for the layer. The message says why, and what to change."""
