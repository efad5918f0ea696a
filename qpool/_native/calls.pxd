# What `_kernels.pyx` shares with `calls.pyx`.

cimport numpy as cnp

include "declarations.pxi"


cdef class Kernel:
    cdef Layer layer
    cdef int64_t planes  # one-channel images in a batch entry, when the channels come first
    cdef object geometry  # owns what `layer` points to

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1
    cdef void watch(self) noexcept
    cdef void begin(self, Call *call, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices,
                    int threads) noexcept


cdef void run_in_parallel(Call *call, int64_t units, double nanoseconds, Task task,
                          void *context) noexcept nogil
cdef int raise_failure(Call *call) except -1
cdef void read_stage(Stage *stage, described) except *
