"""`qpool audit`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console

import qpool
from qpool._audit.presentation import screen
from qpool._audit.presentation.answers import outcome
from qpool._audit.presentation.screen import PROCESSOR
from qpool._audit.results import FailOn
from qpool._cli.failures import Command, Mistake
from qpool._cli.flags import RUNTIME, RUNTIMES, Chosen, input_shapes_option
from qpool._cli.layers import FILE
from qpool._cli.outputs import output_option
from qpool._cli.samples import inputs_option, showing_progress
from qpool._cli.terminal import finish, json_option, say, show_json, text
from qpool._io.documents import read_fields
from qpool.runtimes import Runtime

_ROLE_STYLES = {"heading": "bold", "action": "cyan", "aside": "dim"}
_LABEL_STYLES = {
    "passed": "bold green",
    "same": "bold green",
    "rounding": "bold blue",
    "bias": "bold yellow",
    "wrong": "bold red",
    "refused": "bold red",
    "home": "bold red",
    "failed": "bold red",
}
_NARROWEST, _WIDEST = 40, 120  # in columns: text is hard to read beyond either

details_option = click.option(
    "--details", is_flag=True, help="Print all the advice, and each layer on each target."
)


def show_audit(report: qpool.AuditReport, fail_on: FailOn, baseline: Any, *, details: bool) -> None:
    console = Console()
    width = min(max(console.width, _NARROWEST), _WIDEST) if console.is_terminal else screen.WIDTH
    lay_out = screen.details if details else screen.first_screen
    for line in lay_out(report, outcome(report, fail_on, baseline), width):
        margin = text(line.margin, _LABEL_STYLES.get(line.label or "", "bold"))
        words = text(line.words, _ROLE_STYLES.get(line.role, ""))
        if line.role == "targets":
            words.highlight_regex(PROCESSOR.pattern, "dim")
        console.print(margin, words, sep="", soft_wrap=True)


_MODEL_SUFFIXES = (".onnx", ".tflite", ".pt2")


class ModelOrTarget(click.ParamType):  # type: ignore[type-arg]
    """A word after the first model: a runtime or a group, or else another model, as a `Path`."""

    name = "model"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value.lower().endswith(_MODEL_SUFFIXES):
            return _model_path(value, ctx)
        try:
            return RUNTIMES.convert(value, param, ctx)
        except click.BadParameter as error:
            is_runtime_file = value.endswith((".py", ".json")) or ".py:" in value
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


@click.command(cls=Command)
@click.argument("model", type=FILE)
# An option takes one word, so those after `--target`'s first arrive here, with the other models.
@click.argument("more_targets", nargs=-1, type=ModelOrTarget(), metavar="[MODEL]...")
@click.option(
    "--target",
    "-t",
    "targets",
    type=RUNTIMES,
    metavar="RUNTIME ...",
    multiple=True,
    help="One or more runtimes that qpool info lists, groups (arm, x86, micro, all), or your "
    "own as FILE.py:CLASS.  [default: the other builds of the file's own runtime]",
)
@click.option(
    "--home",
    type=RUNTIME,
    metavar="NAME",
    help="The runtime to compare the targets with.  [default: tflite-xnnpack or onnxruntime]",
)
@inputs_option("to measure the findings on, and each target's effect on one model's output")
@input_shapes_option
@click.option(
    "--fail-on",
    type=click.Choice(["any", "bias", "wrong", "refused"], case_sensitive=False),
    default="bias",
    show_default=True,
    help="Exit with 1 for this grade or a worse one. any is all but same, and warnings too. "
    "unknown fails at all levels but refused.",
)
@click.option(
    "--baseline",
    type=FILE,
    help="An earlier --json output. Its findings do not fail, unless their grade has worsened.",
)
@details_option
@output_option(
    "--html",
    holds="a web page",
    suffixes=(".html", ".htm"),
    help="Also write one model's audit as a page.",
)
@json_option
def audit(
    model: Path,
    more_targets: tuple[Path | Runtime | str, ...],
    targets: Chosen,
    home: Runtime | None,
    inputs: Path | None,
    input_shapes: dict[str, Any],
    fail_on: FailOn,
    baseline: Path | None,
    details: bool,
    html: Path | None,
    as_json: bool,
) -> None:
    """Check each pooling layer of .tflite, .onnx or .pt2 models on other runtimes.

    Each layer is compared with the file's own runtime, and gets a grade on each target. From best
    to worst, they are same, runs, rounding, unknown, bias, wrong and refused.

    \b
    Examples:
      qpool audit model.tflite --target acl onnxruntime --html audit.html
      qpool audit model.onnx --inputs images.npy
      qpool audit a.onnx b.onnx --target arm --fail-on bias
    """
    models, chosen = split_models([model, *targets, *more_targets])
    if (html or inputs) and len(models) > 1:
        raise Mistake(f"{'--html' if html else '--inputs'} takes one model, not {len(models)}")
    accepted = read_fields(baseline, "qpool-audit") if baseline else None  # once: it may be a pipe
    with showing_progress() as progress:
        reports = [
            qpool.audit(
                each,
                chosen or None,
                home=home,
                inputs=inputs,
                input_shapes=input_shapes,
                progress=progress,
            )
            for each in models
        ]
    passes = [report.passes(fail_on, accepted) for report in reports]
    if html:
        reports[0].save_html(html, fail_on=fail_on, baseline=accepted)
    if as_json:
        documents = [report.to_dict() for report in reports]
        show_json(documents if len(models) > 1 else documents[0])
    else:
        for number, report in enumerate(reports):
            if number > 0:
                say()
            show_audit(report, fail_on, accepted, details=details)
    finish(all(passes))
