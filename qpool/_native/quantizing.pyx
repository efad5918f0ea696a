"""Runs the loops of `quantize` and `dequantize`, which are in _native/quantizing.h."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.float cimport FLT_MIN
from libc.math cimport NAN
from libc.stdint cimport int64_t
from libcpp cimport bool

cnp.import_array()

cdef extern from "quantizing.h" namespace "qpool" nogil:
    struct QuantTable:
        const double *scales
        const double *zero_points
        const float *float_scales
        const float *float_zero_points
        const float *reciprocals
        int64_t entries, run

    struct Piece:
        const void *source
        void *target
        int64_t first, count

    ctypedef bool (*Converter)(const Piece &, const QuantTable &) noexcept nogil
    Converter find_converter[Real](char kind, int bytes, bool quantizes, bool with_avx2)

cdef enum:
    ITEMS_BETWEEN_SIGNALS = 1 << 22


cdef class Conversion:
    """Quantizes or dequantizes a tensor, whose item `i` has entry `(i // run) % entries`.

    `real` is float32 or float64, and `stored` one of the integer dtypes, or float64 to dequantize.
    `parameters` has a row of scales and a row of zero points.
    """

    cdef readonly cnp.dtype source_dtype, target_dtype
    cdef cnp.ndarray doubles, floats, reciprocals
    cdef QuantTable table
    cdef Converter convert

    def __cinit__(self, cnp.dtype real, cnp.dtype stored, parameters, int64_t run, *,
                  bint quantizes, bint with_avx2):
        self.source_dtype, self.target_dtype = (real, stored) if quantizes else (stored, real)
        self.doubles = parameters.astype("float64", order="C")
        self.floats = parameters.astype("float32", order="C")
        scales = self.floats[0]
        self.reciprocals = 1 / scales
        self.reciprocals[(scales < FLT_MIN) | (scales > 1 / FLT_MIN)] = NAN
        self.table.reciprocals = <float *> self.reciprocals.data
        self.table.entries, self.table.run = parameters.shape[1], run
        self.table.scales = <double *> self.doubles.data
        self.table.zero_points = self.table.scales + self.table.entries
        self.table.float_scales = <float *> self.floats.data
        self.table.float_zero_points = self.table.float_scales + self.table.entries
        if real.itemsize == 4:
            self.convert = find_converter[float](stored.kind, stored.itemsize, quantizes, with_avx2)
        else:
            self.convert = find_converter[double](stored.kind, stored.itemsize, quantizes,
                                                  with_avx2)

    def takes(self, cnp.ndarray source, cnp.ndarray target):
        """Whether `run` can read and write these arrays where they lie."""
        return (
            cnp.PyArray_ISCARRAY_RO(source) and cnp.PyArray_ISCARRAY(target)
            and source.descr == self.source_dtype and target.descr == self.target_dtype
            and source.size == target.size
        )

    def run(self, cnp.ndarray source, cnp.ndarray target, int64_t first):
        """Converts the tensor's items from number `first` on. False if it met NaN, and stopped."""
        assert self.takes(source, target)
        cdef int64_t done = 0, size = source.size
        cdef Piece piece
        cdef bint is_converted = True
        while is_converted and done < size:
            piece.source = source.data + done * cnp.PyArray_ITEMSIZE(source)
            piece.target = target.data + done * cnp.PyArray_ITEMSIZE(target)
            piece.first, piece.count = first + done, min(size - done, ITEMS_BETWEEN_SIGNALS)
            with nogil:
                is_converted = self.convert(piece, self.table)
            done += piece.count
            PyErr_CheckSignals()
        return is_converted
