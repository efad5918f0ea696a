"""Pools with chosen inputs, for a device to run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qpool._core.arguments import Array, as_name
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.text import abridged
from qpool._devices.probes import aiming, general
from qpool._devices.probes import folder as probe_folder
from qpool._devices.probes import outputs as probe_outputs
from qpool._devices.probes.cases import ProbeCase, case_spec, layer_of
from qpool._devices.probes.own_pools import own_pools
from qpool._io.writing import StrPath
from qpool.models import survey

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["Probe", "ProbeCase", "case_spec", "probe"]


@dataclass(frozen=True, eq=False)
class Probe:
    """Pools with chosen inputs, for a device to run. `probe` makes one.

    Attributes
    ----------
    format : {"tflite", "onnx"}
        The format of its model files.
    cases : tuple
        The pools. Each has a `name`, a `spec` with a batch of 1, its `inputs` with the runs stacked
        on that axis, the `file` that holds it, and the two `ends` that it has there. A model's
        pool also has the names of its `operators`, and of the `nodes` that it stands for.
    model : str
        The name of the model's file, or "" for the general probe.
    ends : {"integer", "float", "convolution", "mixed"}
        What lies before and after each pool. "mixed" leaves that to each case.
    skipped : mapping of str to str
        Each pool of the model that has no case, with the reason.

    Examples
    --------
    >>> case = qpool.probe(format="tflite").cases[0]
    >>> case.name, case.spec.src.shape[0], len(case.inputs)
    ('int8_window_avg_0', 1, 16)
    """

    format: str
    cases: tuple[ProbeCase, ...] = field(repr=False)
    model: str = ""
    ends: str = "integer"
    skipped: Mapping[str, str] = field(default_factory=dict, repr=False)
    _files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @in_standard_floats
    def save(self, folder: StrPath) -> None:
        """Write the model files, the inputs, a runner and a README. This needs the extra `models`.

        Parameters
        ----------
        folder : str or path
            A new or an empty folder.

        Examples
        --------
        >>> qpool.probe(format="onnx").save("probe")
        >>> qpool.Probe.load("probe")
        Probe(format='onnx', model='', ends='integer')
        """
        files = self._files if self.model else probe_folder.general_files(self.cases, self.format)
        if missing := [case.file for case in self.cases if case.file not in files]:
            raise InputValueError(f"the probe was loaded without its file {missing[0]}")
        skipped = [{"node": node, "reason": reason} for node, reason in self.skipped.items()]
        header = {"model_format": self.format, "model": self.model, "ends": self.ends}
        probe_folder.write_folder(Path(folder), {**header, "skipped": skipped}, self.cases, files)

    @classmethod
    @in_standard_floats
    def load(cls, folder: StrPath) -> Probe:
        """Read a probe that `save` or `qpool probe` wrote.

        Parameters
        ----------
        folder : str or path
            The probe's folder. Its inputs must be as they were written.

        Returns
        -------
        Probe

        Examples
        --------
        >>> qpool.probe(ends="float").save("floats")
        >>> qpool.Probe.load("floats").ends
        'float'
        """
        return cls(**probe_folder.read_folder(Path(folder)))

    @in_standard_floats
    def outputs_in(self, outputs: Mapping[str, Any] | StrPath) -> dict[str, Array]:
        """Read a device's outputs, and check that they belong to these cases.

        Parameters
        ----------
        outputs : mapping of str to array or None, or str or path
            The arrays by their cases' names, a .npz file of them, or a folder of dumps. A dump is
            named CASE.npy, CASE.bin and so on, or CASE_0.bin, CASE_1.bin... for each run. A case
            that is absent or None was not run.

        Returns
        -------
        dict of str to array
            The integers of each case that was run, in its layer's output shape and dtype, with
            the runs stacked on the batch axis.

        Raises
        ------
        InputError
            If there are no outputs, or they are swapped, cut short, transposed, the inputs
            themselves, or from another probe. Outputs that are merely wrong are returned.

        Warns
        -----
        RuntimeWarning
            If the device gives a pool in ceil mode a window more or less. That case is left out.

        Examples
        --------
        >>> probe = qpool.probe()
        >>> case = probe.cases[0]
        >>> y = qpool.pool(case.inputs, case.spec.config, quant=case.spec.src.quant)
        >>> list(probe.outputs_in({case.name: y.ravel()}))
        ['int8_window_avg_0']
        """
        return probe_outputs.outputs_in(self.cases, outputs)


@in_standard_floats
def probe(
    model: StrPath | bytes | ModelProto | None = None,
    format: str | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    ends: str | None = None,
) -> Probe:
    """Make pools with chosen inputs, whose outputs show how a device pools.

    Parameters
    ----------
    model : str, path-like, bytes or onnx.ModelProto, optional
        A .tflite or .onnx model. Each of its distinct integer pools becomes a case, with inputs
        that reach every sum of every size of window. Beyond 1024 runs of a case, or 16 MB in all
        (0.8 MB a pool, for over 20), only the sums round the output's thresholds are taken. Without
        a model, the probe is the general one, from which a rule for any model can be learned.
    format : {"tflite", "onnx"}, optional
        The format of the files: the model's own, or by default "tflite".
    input_shapes : mapping of str to sequence of int, optional
        The shapes of the model's inputs, by name, where the file leaves sizes open.
    ends : {"integer", "float", "convolution"}, optional
        What lies round each pool: nothing; a quantize before it and a dequantize after it, so that
        the file reads and writes floats; or, for ONNX, 1x1 convolutions that change no value. The
        default is "integer", but an ONNX model's pool gets the ends with which ONNX Runtime runs
        it as in the model.

    Returns
    -------
    Probe

    Raises
    ------
    InputError
        If the model cannot be read, or has no pool that can be probed.

    Examples
    --------
    >>> probe = qpool.probe(format="onnx", ends="convolution")
    >>> sum(case.inputs.nbytes for case in probe.cases) < 8_000_000
    True
    """
    format = None if format is None else as_name(format, probe_folder.RUNNERS, "format")
    ends = None if ends is None else as_name(ends, probe_folder.ENDS, "ends")
    if model is None and input_shapes:
        raise InputValueError("input shapes need a model: the general probe has its own")
    found = None if model is None else survey(model, input_shapes=input_shapes)
    if found and found.format == "pt2":
        raise InputValueError(
            "qpool writes probes as TFLite or ONNX, and cannot copy the pools of a .pt2 program: "
            "give the .tflite or .onnx model that the device runs, or no model"
        )
    if found and format not in (None, found.format):
        raise InputValueError(
            f"a model's probe has the model's format, {found.format}: leave the format out"
        )
    format = found.format if found else format or "tflite"
    if (format, ends) == ("tflite", "convolution"):
        raise InputValueError("only an ONNX probe has convolutions as its ends")
    if not found:
        return _general_probe(format, ends or "integer")
    name = Path(model).name if isinstance(model, str | os.PathLike) else f"model.{format}"
    cases, files, skipped = own_pools(model, found, ends)
    if not cases:
        reasons = abridged([f"{node}: {why}" for node, why in skipped.items()], 3, "; ")
        raise InputValueError(f"{name} has no pool to probe" + (reasons and f". {reasons}"))
    first, *others = {end for case in cases for end in case.ends}
    return Probe(format, tuple(cases), name, "mixed" if others else first, skipped, files)


def _general_probe(format: str, ends: str) -> Probe:
    cases, rng = [], np.random.default_rng(0)
    for number, spec in enumerate(map(case_spec, general.general_layers(format))):
        layer = layer_of(spec)
        inputs = aiming.aimed_inputs(layer, general.RUNS, aiming.at_hard_totals, rng)
        name = f"{general.class_of(layer)}_{number}"
        cases.append(ProbeCase(name, spec, inputs, ends=(ends, ends)))
    return Probe(format, tuple(probe_folder.in_files(cases, format)), ends=ends)
