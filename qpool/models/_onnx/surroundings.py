"""The facts about an ONNX pool's neighbours that decide how a runtime runs it: its `details`."""

from __future__ import annotations

from dataclasses import dataclass

# ONNX Runtime copies a QuantizeLinear or DequantizeLinear to the far side of these.
PROPAGATING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


@dataclass(frozen=True)
class Step:
    """An operator between a pool and the DequantizeLinear or QuantizeLinear on one side of it."""

    operator: str
    # Whether its result has a second reader, or None if that depends on other rewrites.
    is_shared: bool | None = False
    bounds: tuple[float, float] | None = None  # of a Relu or a Clip


@dataclass(frozen=True)
class QuantizedEnd:
    """How the quantization on one side of a pool is spelled."""

    steps: tuple[Step, ...] = ()  # in the order in which they run
    dtype: str = ""
    is_contrib: bool = False  # whether its operator is com.microsoft's
    is_per_axis: bool = False
    scale_dtype: str = "float32"
    scale_rank: int = 0
    zero_point_rank: int | None = 0  # None if the zero point is left out
    # Whether the integers go from a QuantizeLinear to one DequantizeLinear with one reader, and
    # both state the same single zero point. None if that depends on other rewrites.
    is_lone_pair: bool | None = False
    has_output_dtype: bool = False  # as an attribute of the QuantizeLinear
    is_merged: bool = False  # from pairs in a row, whose scales or zero points differ
    # For each copy of its pair that is made further on: whether that has a second reader.
    copies_beyond: tuple[bool | None, ...] = ()


@dataclass(frozen=True)
class Surroundings:
    """A pool's operators, and what lies on each side of them. An end is None if it is float."""

    operators: tuple[str, ...]
    opset: int
    before: QuantizedEnd | None = None
    after: QuantizedEnd | None = None
    is_result_shared: bool | None = False  # as `Step.is_shared`
    # For a reduction, the spatial axes that each of its steps takes, counted from 0.
    axes_by_step: tuple[tuple[int, ...], ...] = ()
    has_dilations: bool = False  # as an attribute, even of ones
    has_pad: bool = False  # a Pad, which the configuration has as its padding
    has_folded_pad: bool = False  # whether ONNX Runtime makes it counted padding too
    is_in_a_graph: bool = False  # whether any float work comes before or after the two ends
    unmodelled: str | None = None  # something here whose effect on the bytes is not known

    @property
    def has_half_scales(self) -> bool:
        return any(end and end.scale_dtype == "float16" for end in (self.before, self.after))
