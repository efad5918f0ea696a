# The kernels' common base, and the kernel that only copies.

from libc.string cimport memcpy

cnp.import_array()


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


cdef inline const void *data_of(cnp.ndarray array) noexcept:
    return cnp.PyArray_DATA(array)


cdef void read_axis(Axis *axis, described) except *:
    axis.size, axis.count, axis.kernel = described.size, described.outputs, described.kernel
    axis.stride, axis.dilation, axis.before = described.stride, described.dilation, described.before
    axis.lead, axis.tail = described.lead, described.tail
    axis.slots = <const Slot *> data_of(described.slots)


cdef class Kernel:
    """Runs one plan. Its arrays must be C-contiguous, aligned, of the plan's shapes, and apart."""

    def __init__(self, geometry):
        self.geometry = geometry
        read_axis(&self.layer.depth, geometry.depth)
        read_axis(&self.layer.rows, geometry.rows)
        read_axis(&self.layer.columns, geometry.columns)
        self.layer.channels = geometry.channels
        self.layer.nanoseconds = geometry.nanoseconds
        self.layer.block_columns = geometry.block_columns
        self.planes = geometry.planes

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        raise NotImplementedError

    cdef void watch(self) noexcept:
        """Asks `run` to return 1 if it saw, at no cost, that every result was finite."""

    cdef void begin(self, Call *call, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices,
                    int threads) noexcept:
        call.x, call.y = cnp.PyArray_DATA(x), cnp.PyArray_DATA(y)
        call.indices = NULL
        if indices is not None:
            call.indices = <int64_t *> cnp.PyArray_DATA(indices)
        call.images = cnp.PyArray_DIM(x, 0) * self.planes
        call.threads, call.watched, call.outcome = threads, 0, 0
        call.interrupted = interrupted


cdef void run_in_parallel(Call *call, int64_t units, double nanoseconds, Task task,
                          void *context) noexcept nogil:
    """`parallel` for other modules, so that the process has one pool of threads."""
    parallel(call[0], units, nanoseconds, task, context)


cdef int raise_failure(Call *call) except -1:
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
