"""PyTorch's tensors and pooling modules. `import qpool` does not load this, or PyTorch."""

from qpool._core.errors import needing as _needing

with _needing("torch"):
    from qpool.torch._capture import PoolInputs, capture
    from qpool.torch._modules import config_of
    from qpool.torch._pooling import pool

__all__ = ["PoolInputs", "capture", "config_of", "pool"]
