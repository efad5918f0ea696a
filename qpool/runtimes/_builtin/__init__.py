"""The libraries that qpool reproduces, a file or a folder each. docs/runtimes/ has their rules.

They import the public names of `qpool.runtimes` and `qpool.models` alone, as a plug-in would.
"""

from qpool.runtimes import Runtime

from .acl import Acl, Acl526Sve2, Acl2008, Acl2502, AclSve2
from .cmsis_nn import CmsisNn
from .ethos_u import EthosU55, EthosU85
from .executorch import ExecuTorch
from .litert import LiteRt, LiteRtArm, LiteRtMicro, LiteRtXnnpack, LiteRtXnnpackArm
from .mnn import Mnn, MnnArm
from .mxnet import MxNet
from .onednn import OneDnn
from .onnxruntime import OnnxRuntime, OnnxRuntimeArm, OnnxRuntimeQdq
from .openvino import OpenVino
from .pytorch import Torch, TorchArm, TorchAvx2, TorchPt2e, TorchQnnpack
from .tosa import Tosa


class ExactRuntime(Runtime):
    """Real arithmetic rounded once, with the shapes of PyTorch and ONNX: `Runtime`'s defaults."""

    name = "exact"
    version = "qpool's own"
    takes_pad_value = True
    takes_adaptive = True
    takes_divisor_override = True
    is_converted = False


RUNTIMES: tuple[Runtime, ...] = (
    ExactRuntime(),
    *(Acl(), AclSve2(), Acl526Sve2(), Acl2502(), Acl2008()),
    *(LiteRt(), LiteRtXnnpack(), LiteRtArm(), LiteRtXnnpackArm(), LiteRtMicro()),
    *(OnnxRuntime(), OnnxRuntimeArm(), OnnxRuntimeQdq()),
    *(Torch(), TorchAvx2(), TorchQnnpack(), TorchArm(), TorchPt2e(), ExecuTorch()),
    *(CmsisNn(), EthosU55(), EthosU85(), Tosa()),
    *(Mnn(), MnnArm(), MxNet(), OneDnn(), OpenVino()),
)
