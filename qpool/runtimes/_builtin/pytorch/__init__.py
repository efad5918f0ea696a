"""PyTorch on the CPU.

With `quant`, uint8, int8 and int32 are quint8, qint8 and qint32. A channels-last layout is the
tensor's memory order. A global average is adaptive_avg_pool to 1, and a global max is one window.
"""

from .pt2e import TorchPt2e
from .qnnpack import TorchArm, TorchQnnpack
from .x86 import Torch, TorchAvx2

__all__ = ["Torch", "TorchArm", "TorchAvx2", "TorchPt2e", "TorchQnnpack"]
