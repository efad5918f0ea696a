"""The typed-memoryview kernels, which serve every plan on any processor.

Both see the input as one flat run of items, and leave vectorizing to the compiler. The line kernel
takes the usual maxima and means, a row of outputs at a time. The walk kernel takes all the rest, a
window at a time. The included files hold one job each.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
)
from libc.string cimport memcpy

from qpool._kernels cimport (
    Axis, Call, DoubleLineStage, FloatLineStage, Kernel, Layer, Slot, Stage, double_to_half,
    first_tap, half_to_float, input_pixels, kCodes, kDoubleLine, kFloatException, kFloatLine,
    kInt8Flip, kMultiplyHigh, kMultiplyHighEven, kNanInInteger, output_pixels, raise_failure,
    read_stage, report, round_to_even, run_in_parallel, settled, slot_at, small_to_double,
)

cnp.import_array()

include "_native/memoryviews/views.pxi"

include "_native/memoryviews/passes.pxi"
include "_native/memoryviews/line_stages.pxi"
include "_native/memoryviews/line_kernel.pxi"

include "_native/memoryviews/windows.pxi"
include "_native/memoryviews/output_stages.pxi"
include "_native/memoryviews/window_reductions.pxi"
include "_native/memoryviews/walk_kernel.pxi"
