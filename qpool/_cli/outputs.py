"""Options that name a file to write, and the check that writing it loses nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from qpool._core.errors import InputError, InputValueError
from qpool._core.text import alternatives
from qpool._io.arrays import array_files
from qpool._io.dumps import SELF_DESCRIBING, TEXT_SUFFIXES
from qpool._io.writing import check_reachable, is_standard_output

_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_DUMP_SUFFIXES = (*SELF_DESCRIBING, *TEXT_SUFFIXES, *_RAW_SUFFIXES)
_NO_DUMP_SUFFIXES = (".onnx", ".tflite", ".pt2", ".html", ".py")


class _Output(click.Path):
    """A file to write, with the suffixes of what is written."""

    def __init__(self, holds: str, suffixes: tuple[str, ...], suffix_chooses: bool) -> None:
        super().__init__(dir_okay=False, path_type=Path)
        self._holds, self._suffixes, self._suffix_chooses = holds, suffixes, suffix_chooses

    def require_suffix(self, path: Path) -> None:
        is_stream = is_standard_output(path) or (path.exists() and not path.is_file())
        if is_stream and not self._suffix_chooses:
            return
        for name in (path, path.resolve()):  # a link is written through
            suffix = name.suffix.lower()
            is_new_raw = self._suffixes is _DUMP_SUFFIXES and not name.exists()
            if suffix not in self._suffixes and not (
                is_new_raw and suffix not in _NO_DUMP_SUFFIXES
            ):
                listed = alternatives(self._suffixes)
                raise InputValueError(
                    f"{name} would hold {self._holds}, so its suffix must be {listed}"
                )


def output_option(
    *names: str,
    holds: str,
    suffixes: tuple[str, ...],
    suffix_chooses: bool = False,
    **settings: Any,
) -> Callable[[Any], Any]:
    """A file to write. Unless the suffix chooses the format, it may be a device or a pipe too."""

    def check(ctx: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {str(path.parent)!r}")
        if path == Path("-"):
            raise click.BadParameter("name a file; /dev/stdout is one")
        return path

    return click.option(
        *names, type=_Output(holds, suffixes, suffix_chooses), callback=check, **settings
    )


def dump_option(purpose: str, *, required: bool = False) -> Callable[[Any], Any]:
    """`--output`, for a dump. A new file may have an unknown suffix, and then gets raw bytes."""
    text = f"{purpose}: .npy, .npz, .pb, text such as .txt, .csv or .h, or raw bytes as .bin."
    return output_option(
        "--output", "-o", holds="a dump", suffixes=_DUMP_SUFFIXES, required=required, help=text
    )


def _named_files(ctx: click.Context) -> tuple[list[Path], list[tuple[Path, _Output]]]:
    """The inputs and the outputs among a command's arguments."""
    inputs, outputs = list[Path](), list[tuple[Path, _Output]]()
    for parameter in ctx.command.params:
        value = ctx.params.get(parameter.name or "")
        values = value if isinstance(value, tuple) else [value]
        paths = [each for each in values if isinstance(each, Path)]
        if isinstance(parameter.type, _Output):
            outputs += [(path, parameter.type) for path in paths]
        else:
            inputs += paths
    return inputs, outputs


def writes_data_to_stdout(ctx: click.Context) -> bool:
    _, outputs = _named_files(ctx)
    return any(is_standard_output(path) for path, _ in outputs)


def check_outputs(ctx: click.Context, other_inputs: Iterable[Path]) -> None:
    """Refuse an output that would replace an input, another output, or a file of another kind."""
    inputs, outputs = _named_files(ctx)
    paths = [path for path, _ in outputs]
    for path in (*inputs, *paths):
        check_reachable(path)
    for number, path in enumerate(paths):
        if path.resolve() in map(Path.resolve, paths[:number]):
            raise InputValueError(f"{path} is named as two outputs")
    require_no_input(
        paths, [*inputs, *other_inputs, *_external_data(ctx.params.get("model"), paths)]
    )
    for path, output in outputs:
        output.require_suffix(path)


def require_no_input(outputs: Iterable[Path], inputs: list[Path]) -> None:
    """Refuse an output that is one of the inputs, or is among the arrays of an input folder."""
    for output in filter(Path.is_file, outputs):
        if any(file.exists() and output.samefile(file) for p in inputs for file in array_files(p)):
            raise InputValueError(f"{output} is an input too, and would be lost: use another name")


def _external_data(model: Path | None, outputs: list[Path]) -> Iterator[Path]:
    """The files that hold an ONNX model's weights. They are looked up only if one is at risk."""
    if model and model.is_file() and model.suffix != ".tflite" and any(map(Path.is_file, outputs)):
        with suppress(InputError, ImportError):  # the command says why it cannot read the model
            from qpool.models._onnx.storage import external_tensors, location_of, own_copy

            for tensor in external_tensors(own_copy(model, str(model))):
                yield model.parent / location_of(tensor)
