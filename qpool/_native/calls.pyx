"""The call of a prepared layer, the kernels' base class, and the binding of the vector loops.

The included files hold one job each. `calls.pxd` says what `_kernels.pyx` takes from here.
"""

include "kernel.pxi"
include "vectorcall.pxi"
include "caller.pxi"
include "vector_kernel.pxi"
include "transposed_kernel.pxi"
