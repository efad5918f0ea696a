# The kernels' common base, and those kernels that only bind other code.

cimport numpy as cnp
from libc.string cimport memcpy

cnp.import_array()

# Below this, releasing the GIL would be a noticeable share of a call.
cdef double BRIEF_NANOSECONDS = 2000


cdef extern from *:
    """
    static int qpool_interrupted() {
        const PyGILState_STATE state = PyGILState_Ensure();
        const int failed = PyErr_CheckSignals();  // leaves the handler's exception set
        PyGILState_Release(state);
        return failed;
    }
    """
    int interrupted "qpool_interrupted"() noexcept nogil


cdef void read_axis(Axis *axis, tuple described) except *:
    cdef cnp.ndarray slots
    (axis.size, axis.count, axis.kernel, axis.stride, axis.dilation, axis.before,
     axis.lead, axis.tail, slots) = described
    axis.slots = <const Slot *> cnp.PyArray_DATA(slots)


cdef class Kernel:
    """Runs one plan. Its arrays must be C-contiguous, aligned, of the plan's shapes, and apart."""

    cdef Layer layer
    cdef int64_t planes  # one-channel images in a batch entry, when the channels come first
    cdef object geometry  # owns what `layer` points to

    def __init__(self, geometry):
        self.geometry = geometry
        read_axis(&self.layer.depth, geometry.axes[0])
        read_axis(&self.layer.rows, geometry.axes[1])
        read_axis(&self.layer.columns, geometry.axes[2])
        self.layer.channels = geometry.channels
        self.layer.nanoseconds = geometry.nanoseconds
        self.layer.block_columns = geometry.block_columns
        self.planes = geometry.planes

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        raise NotImplementedError

    cdef inline void begin(self, Call *call, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices,
                           int threads) noexcept:
        call.x, call.y = cnp.PyArray_DATA(x), cnp.PyArray_DATA(y)
        call.indices = NULL
        if indices is not None:
            call.indices = <int64_t *> cnp.PyArray_DATA(indices)
        call.images = cnp.PyArray_DIM(x, 0) * self.planes
        call.threads, call.watched, call.outcome = threads, 0, 0
        call.interrupted = interrupted


cdef inline int raise_failure(Call *call) except -1:
    if call.outcome & kInterrupted:
        return -1  # the signal handler's exception is already set
    if call.outcome & kOutOfMemory:
        raise MemoryError("no memory left for a kernel's scratch space")
    return 0


cdef class CopyKernel(Kernel):
    """For windows of one cell that leave every value as it is."""

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        cdef size_t size = cnp.PyArray_NBYTES(x)
        with nogil:
            memcpy(cnp.PyArray_DATA(y), cnp.PyArray_DATA(x), size)
        return 0


cdef Loop find_loop(str build, str loop, str reduction, str dtype) except *:
    cdef FinderPointer finder = finder_for(build.encode())
    cdef Loop found
    found.run = NULL
    found.lanes = 0
    if finder != NULL and (not dtype.startswith("float") or float_flags_work()):
        found = finder(loop.encode(), reduction.encode(), dtype.encode())
    return found


def has_build(str build):
    """Whether that build of the vector loops is compiled in, and this processor can run it."""
    return finder_for(build.encode()) != NULL


def loop_lanes(str build, str loop, str reduction, str dtype):
    """How many items a vector of that loop holds, or 0 if there is no such loop."""
    return find_loop(build, loop, reduction, dtype).lanes


cdef class VectorKernel(Kernel):
    """Binds a vector loop. A float call that meets NaN or overflows is redone by `careful`."""

    cdef Loop loop, clamp
    cdef int watched
    cdef Kernel careful
    cdef object owned

    def __init__(self, geometry, binding):
        Kernel.__init__(self, geometry)
        self.owned, self.careful = binding, binding.careful
        self.loop = find_loop(binding.build, binding.loop, binding.reduction, binding.dtype)
        if self.loop.run == NULL or binding.stages.itemsize != sizeof(Stage):
            raise ValueError(f"this build cannot run {binding}")
        self.layer.stages = <const Stage *> cnp.PyArray_DATA(binding.stages)
        self.layer.blank_row = cnp.PyArray_DATA(binding.blank_row)
        if binding.bounds is not None:
            self.layer.bounds[0], self.layer.bounds[1] = binding.bounds
            self.clamp = find_loop(binding.build, "clamp", "", binding.out_dtype)
        if self.careful is not None:
            self.watched = FE_OVERFLOW | FE_INVALID

    cdef inline void run_loops(self, Call *call) noexcept nogil:
        self.loop.run(self.layer, call[0])
        if self.clamp.run != NULL and not call.outcome:
            self.clamp.run(self.layer, call[0])

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        cdef Call call
        self.begin(&call, x, y, indices, threads)
        call.watched = self.watched
        if call.images * self.layer.nanoseconds < BRIEF_NANOSECONDS:
            self.run_loops(&call)
        else:
            with nogil:
                self.run_loops(&call)
        if call.outcome == kNeedsCare:
            return self.careful.run(x, y, indices, threads)
        return raise_failure(&call)
