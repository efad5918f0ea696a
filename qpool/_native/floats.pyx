"""Switches a thread between standard floats and its caller's. See _native/floats.h."""

cdef extern from "floats.h" namespace "qpool":
    cppclass FloatSwitch:
        bint set_standard(bint wanted)

    FloatSwitch &this_threads_switch()


cdef class Floats:
    """A `with` block in standard floats, or in those that the thread had when it entered qpool.

    It is compiled so that Ctrl-C cannot come between a switch and the block that undoes it.
    """

    cdef bint is_standard, was_standard

    def __cinit__(self, *, bint standard):
        self.is_standard = standard

    def __enter__(self):
        self.was_standard = this_threads_switch().set_standard(self.is_standard)

    def __exit__(self, kind, error, traceback):
        this_threads_switch().set_standard(self.was_standard)
