from qpool._dispatch.geometry import Geometry
from qpool._dispatch.lines import LineBinding
from qpool._dispatch.walks import WalkBinding
from qpool._native.calls import Kernel

CHANNEL_TILE: int
MOST_LINE_TAPS: int
NARROW_PIXEL_BYTES: int

class LineKernel(Kernel):
    def __init__(self, geometry: Geometry, binding: LineBinding) -> None: ...

class WalkKernel(Kernel):
    def __init__(self, geometry: Geometry, binding: WalkBinding) -> None: ...
