# Binds a vector kernel to arrays whose channels lie the other way round.

cimport cython


cdef void pool_group(void *kernel, Call *call) noexcept nogil:
    (<VectorKernel> kernel).run_loops(call)


cdef void read_side(Side *side, described) except *:
    side.pixels, side.item_bytes, side.is_planar = described


@cython.final
cdef class TransposedKernel(Kernel):
    """Runs `inner` on a group of channels at a time. The memory of `x` lies as `binding` says."""

    cdef Transposed plan
    cdef Loop loop
    cdef VectorKernel inner
    cdef readonly object binding

    def __init__(self, binding):
        self.binding, self.inner, self.planes = binding, binding.inner.kernel, 1
        self.loop = (<CompiledLoop?> binding.loop).loop
        read_side(&self.plan.input, binding.input)
        read_side(&self.plan.output, binding.output)
        self.plan.channels, self.plan.group = binding.channels, binding.inner.group
        self.plan.pools_planes = binding.inner.pools_planes
        self.plan.nanoseconds = binding.nanoseconds_to_move + self.inner.layer.nanoseconds * (
            self.plan.group if self.plan.pools_planes else 1
        )
        self.plan.pool, self.plan.context = pool_group, <void *> self.inner

    cdef void watch(self) noexcept:
        self.inner.watch()

    cpdef int run(self, cnp.ndarray x, cnp.ndarray y, cnp.ndarray indices, int threads) except -1:
        cdef Transposed plan = self.plan
        cdef Call *call = &plan.call
        self.begin(call, x, y, indices, threads)
        call.watched = self.inner.watched
        cdef double groups = <double> call.images * self.plan.channels / self.plan.group
        if groups * self.plan.nanoseconds < BRIEF_NANOSECONDS:
            self.loop.run(self.layer, call[0])
        else:
            with nogil:
                self.loop.run(self.layer, call[0])
        if call.outcome == kFloatException:
            return self.binding.fallback.run(cnp.PyArray_GETCONTIGUOUS(x), y, indices, threads)
        raise_failure(call)
        return self.inner.is_watching
