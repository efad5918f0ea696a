"""`qpool capture`."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import qpool
from qpool._cli.failures import Command, Mistake
from qpool._cli.flags import RUNTIME
from qpool._cli.layers import FILE
from qpool._cli.outputs import require_no_input
from qpool._cli.samples import inputs_option, showing_progress
from qpool._cli.terminal import finish, json_option, say, show_json, show_table
from qpool._io.streams import GrowingArray
from qpool.models import PoolingNode
from qpool.runtimes import Runtime

_MAX_NAME_LENGTH = 80
_UINT16_TO_INT16 = -(2**15)


@click.command(cls=Command)
@click.argument("model", type=FILE)
@inputs_option("to run the model on", required=True)
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="The folder that gets a .npy file for each pool.",
)
@click.option(
    "--home",
    type=RUNTIME,
    metavar="NAME",
    help="The runtime to run the model on.  [default: tflite-xnnpack or onnxruntime]",
)
@click.option(
    "--dequantize", is_flag=True, help="Write quantized inputs as real values, for qpool calibrate."
)
@json_option
def capture(
    model: Path, inputs: Path, output: Path, home: Runtime | None, dequantize: bool, as_json: bool
) -> None:
    """Run a .tflite or .onnx model on data, and save what each of its pools reads.

    The files are inputs for compare, identify and calibrate. A pool that the data cannot be
    followed to is a finding.

    \b
    Example:
      qpool capture model.tflite --inputs images.npy -o pools
    """
    if output.resolve().is_relative_to(inputs.resolve()):
        raise Mistake(f"{output} would be read as more inputs next time: use another folder")
    nodes = qpool.models.survey(model).nodes_by_name
    if not nodes:
        raise Mistake(f"{model} has no pooling node")
    paths = {name: output / _file_name(node) for name, node in nodes.items()}
    require_no_input(paths.values(), [model, inputs])
    with showing_progress() as progress:
        batches = qpool.models.capture(
            model, inputs, home=home, dequantize=dequantize, progress=progress
        )
        if not dequantize:
            batches = (
                {name: _as_its_layer_takes_it(x, nodes[name]) for name, x in batch.items()}
                for batch in batches
            )
        written = _save(batches, output, paths)
    entries = [
        {"index": nodes[name].index, "name": nodes[name].name, "file": str(paths[name])}
        | {"dtype": str(array.dtype), "shape": array.shape}
        for name, array in written.items()
    ]
    left_out = [name for name in nodes if name not in written]
    if as_json:
        show_json({"pools": entries, "left_out": left_out})
    else:
        show_table(["node", "name", "file", "dtype", "shape"], (e.values() for e in entries))
        if any(np.dtype(array.dtype).kind != "f" for array in written.values()):
            say("These are the stored integers. For qpool calibrate, add --dequantize.")
        for name in left_out:
            why = (
                nodes[name].problem or "no tensor of the main graph gives its input for each sample"
            )
            say(f"Left out {name!r}: {why}.", "yellow")
    finish(not left_out)


def _file_name(node: PoolingNode) -> str:
    """The node's number, which `--node` takes, and what of its name is safe in any file system."""
    words = re.findall(r"[A-Za-z0-9]+", node.name)
    return f"{node.index}-{'_'.join(words)[-_MAX_NAME_LENGTH:] or 'pool'}.npy"


def _as_its_layer_takes_it(x: NDArray[Any], node: PoolingNode) -> NDArray[Any]:
    """`--model` takes uint16 as int16, and an average whose output is left in float as floats."""
    assert node.src
    dtype = node.spec.src.dtype
    if dtype == x.dtype:
        return x
    if dtype == np.int16:
        return (x.astype(np.int32) + _UINT16_TO_INT16).astype(dtype)
    assert node.src.quant
    return qpool.dequantize(x, node.src.quant, dtype=dtype)


def _save(
    batches: Iterable[dict[str, NDArray[Any]]], folder: Path, paths: dict[str, Path]
) -> dict[str, GrowingArray]:
    """Write each pool's batches to its file. No file is replaced until all are whole."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays: dict[str, GrowingArray] = {}
    with tempfile.TemporaryDirectory(prefix=".qpool-", dir=folder) as drafts:
        for batch in batches:
            for name, x in batch.items():
                if name not in arrays:
                    arrays[name] = GrowingArray(Path(drafts, paths[name].name))
                arrays[name].extend(x)
        for name, array in arrays.items():
            array.path.replace(paths[name])
    return arrays
