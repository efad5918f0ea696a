"""The ways in which a runtime can turn a window of integers into an output."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from qpool._core.arguments import Array
from qpool._core.geometry import Ints
from qpool._core.tensor import QuantParams


@dataclass(frozen=True)
class Exact:
    """Real arithmetic, rounded once to nearest with ties to even.

    Parameters
    ----------
    quant, out_quant : QuantParams, optional
        How the input and the output are read. None is scale 1 and zero point 0, so `Exact()`
        works on the stored integers and ignores the layer's quantization.

    Examples
    --------
    >>> class IgnoresScales(qpool.runtimes.Runtime):
    ...     def arithmetic(self, layer):
    ...         return qpool.runtimes.Exact()
    >>> x = np.full((1, 2, 2, 1), 8, np.int8)
    >>> qpool.max_pool(x, 2, out_quant=qpool.QuantParams(2), runtime=IgnoresScales()).item()
    8
    """

    quant: QuantParams | None = None
    out_quant: QuantParams | None = None


@dataclass(frozen=True)
class Windows:
    """Many windows of one size, in one band of channels: the argument of a `Formula`.

    Parameters
    ----------
    total : array of int64
        Each window's sum or maximum, of the integers as stored. The function may change it.
    cells : int
        How many input elements each window holds.
    divisor : int
        What an average divides by: the product of `Runtime.divisors` along the axes.
    channel : int
        The band's first channel.
    shape : tuple of int, optional
        How many elements each window has along each spatial axis. It is empty unless the `Formula`
        has `reads_shape`.

    Examples
    --------
    >>> windows = qpool.runtimes.Windows(np.array([9, 10, 11]), cells=4, divisor=4, channel=0)
    >>> (windows.total // windows.divisor).tolist()
    [2, 2, 2]
    """

    total: Ints
    cells: int
    divisor: int
    channel: int
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Formula:
    """Integer outputs as a NumPy function of each window's sum.

    qpool fits its compiled kernels to the function, and proves things by evaluating it.

    Parameters
    ----------
    function : callable
        Takes `Windows`, and returns one whole number for each sum. qpool saturates them.
    bands : tuple of int, optional
        The channels, after 0, at which the function changes, such as where a vector loop hands
        over to a scalar one.
    reads_shape : bool, default False
        Whether the function needs `Windows.shape`, as one that divides by each size in turn does.
        Windows of 2x3 and of 3x2 elements are then told apart.
    never_falls : bool, default False
        Your word that a larger sum never gives a smaller output. qpool then looks only at the
        output's steps, and not at every sum, so large windows get a fast kernel, and get it sooner.

    Examples
    --------
    >>> class Floors(qpool.runtimes.Runtime):
    ...     def arithmetic(self, layer):
    ...         return qpool.runtimes.Formula(lambda w: w.total // w.divisor)
    >>> qpool.avg_pool(np.uint8([2, 3, 3, 3]).reshape(1, 2, 2, 1), 2, runtime=Floors()).item()
    2
    """

    function: Callable[[Windows], Array]
    bands: tuple[int, ...] = ()
    reads_shape: bool = False
    never_falls: bool = False


@dataclass(frozen=True)
class OrderedSum:
    """An integer average that adds its dequantized elements in float32, in row-major order.

    The output is `round(sum(scale * (x - zero_point)) / divisor / out_scale + out_zero_point)`,
    with each step in float32. So is the saturation: int32 ends at 2**31 - 128. The sum's rounding
    errors decide ties, so no `Formula` gives these bytes.

    Parameters
    ----------
    scale, zero_point : float, int
        The input's quantization.
    out_scale, out_zero_point : float, int
        The output's.
    reciprocals : bool, default False
        Multiply by `1 / divisor` and `1 / out_scale`, in place of dividing.
    weigh_cells : bool, default False
        In a window wholly inside the input, multiply each element by `1 / divisor`, and not the
        sum.
    ties_away : bool, default False
        Round by adding 0.5 and truncating, in place of taking ties to even.

    Examples
    --------
    >>> class AddsFloats(qpool.runtimes.Runtime):
    ...     def arithmetic(self, layer):
    ...         return qpool.runtimes.OrderedSum(ties_away=True)
    >>> qpool.avg_pool(np.uint8([2, 3, 2, 3]).reshape(1, 2, 2, 1), 2, runtime=AddsFloats()).item()
    3
    """

    scale: float = 1.0
    zero_point: int = 0
    out_scale: float = 1.0
    out_zero_point: int = 0
    reciprocals: bool = False
    weigh_cells: bool = False
    ties_away: bool = False


@dataclass(frozen=True)
class Cells:
    """The elements of many windows of one size, in one band of channels: what a `CellFormula` gets.

    Parameters
    ----------
    values : array of int64
        One row for each window, with its input elements as stored, in row-major order. The function
        may change it.
    shape : tuple of int
        How many elements a window has along each spatial axis.
    divisor : int
        What an average divides by.
    channel : int
        The band's first channel.
    is_whole : bool
        Whether the windows lie wholly inside the input.
    skipped : tuple of int, optional
        For a formula with `reads_skipped`: how many taps lie before the input, along each axis.

    Examples
    --------
    >>> cells = qpool.runtimes.Cells(np.array([[2, 3, 3, 3]]), (2, 2), 4, channel=0, is_whole=True)
    >>> (cells.values // cells.divisor).sum(axis=1).tolist()
    [0]
    """

    values: Ints
    shape: tuple[int, ...]
    divisor: int
    channel: int
    is_whole: bool
    skipped: tuple[int, ...] = ()


@dataclass(frozen=True)
class CellFormula:
    """An integer average or sum as a NumPy function of each window's elements.

    It is for what no function of the sum gives, such as floats that are added in some order.
    It runs in NumPy, so far more slowly than the other kinds of arithmetic.

    Parameters
    ----------
    function : callable
        Takes `Cells`, and returns one whole number for each window. qpool saturates them.
    bands : tuple of int, optional
        The channels, after 0, at which the function changes.
    bounds : callable, optional
        Takes `Windows`, and returns two arrays: for each sum, a lower and an upper bound on the
        output of any window with that sum. Without it, `equivalent` can find differences, and
        can prove nothing. See `rounding.float_sum_range`.
    is_exact : bool, default True
        False if `function` is only one of the results that the runtime may give, as when the order
        of its additions is not known. `equivalent` then trusts `bounds` alone.
    reads_skipped : bool, default False
        Whether the function needs `Cells.skipped`, as when padding has a place in its sum.

    Examples
    --------
    >>> class DividesFirst(qpool.runtimes.Runtime):
    ...     def arithmetic(self, layer):
    ...         return qpool.runtimes.CellFormula(lambda c: (c.values // c.divisor).sum(axis=1))
    >>> x = np.uint8([6, 7, 7, 7]).reshape(1, 2, 2, 1)
    >>> qpool.avg_pool(x, 2, runtime=DividesFirst()).item()
    4
    """

    function: Callable[[Cells], Array]
    bands: tuple[int, ...] = ()
    bounds: Callable[[Windows], tuple[Array, Array]] | None = None
    is_exact: bool = True
    reads_skipped: bool = False


@dataclass(frozen=True, kw_only=True)
class UnorderedSum(CellFormula):
    """A float sum in an order that is not known, which cannot matter to two terms among zeros."""

    zero_points: tuple[int, ...]  # the element that adds nothing: one for all channels, or one each


@dataclass(frozen=True, kw_only=True)
class RowMajorSum(OrderedSum):
    """An `OrderedSum` with the further options that the vector loops have, for a `FloatSum`."""

    scale_reciprocal: bool = False  # multiply by `1 / out_scale`, whatever `reciprocals` says
    zero_point_last: bool = False  # add it after rounding
    is_fused: bool = (
        False  # weigh each element and add it with one rounding; and round ties exactly
    )


@dataclass(frozen=True, kw_only=True)
class FloatSum(CellFormula):
    """A float32 sum in a known order, in parts from which compiled kernels can be made."""

    terms: Callable[[Ints, int], Array] = field(compare=False)  # of stored values, in a channel
    add: Callable[[Array, Cells], Array] | None = field(
        compare=False
    )  # rows of terms, if it only adds
    finish: Callable[[Array, Cells], Array] = field(compare=False)  # sums, as outputs
    row_major: RowMajorSum | None = None  # the same bytes, where that can give them


PlannedArithmetic = Exact | Formula | OrderedSum | CellFormula
