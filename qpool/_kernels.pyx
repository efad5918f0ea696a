"""The call of a prepared layer, the kernels' base class, and the binding of the vector loops.

The included files hold one job each. `_kernels.pxd` says what `_memoryviews.pyx` takes from here.
"""

include "_native/kernel.pxi"
include "_native/vectorcall.pxi"
include "_native/caller.pxi"
include "_native/vector_kernel.pxi"
include "_native/transposed_kernel.pxi"
