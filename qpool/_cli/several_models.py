"""Splits `qpool audit`'s words into models and targets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from qpool._cli.flags import RUNTIMES
from qpool._cli.layers import FILE

_MODEL_SUFFIXES = (".onnx", ".tflite")


class ModelOrTarget(click.ParamType):  # type: ignore[type-arg]
    """A word after the first model: a runtime or a group, or else another model, as a `Path`."""

    name = "model"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value.lower().endswith(_MODEL_SUFFIXES):
            return _model_path(value, ctx)
        try:
            return RUNTIMES.convert(value, param, ctx)
        except click.BadParameter as error:
            is_runtime_file = value.endswith(".py") or ".py:" in value
            if Path(value).exists() and not is_runtime_file:
                return _model_path(value, ctx)
            raise click.BadParameter(error.message, ctx, param_hint="MODEL or --target") from error


def _model_path(value: str, ctx: click.Context | None) -> Any:
    try:
        return FILE.convert(value, None, ctx)
    except click.BadParameter as error:
        raise click.BadParameter(error.message, ctx, param_hint="MODEL") from error


def split_models(words: Sequence[Any]) -> tuple[list[Path], list[Any]]:
    """The models among the words, and the targets."""
    models = [word for word in words if isinstance(word, Path)]
    return models, [word for word in words if not isinstance(word, Path)]
