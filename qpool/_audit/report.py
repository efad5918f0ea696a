"""An audit's report: its gate, its JSON and its page."""

from __future__ import annotations

from typing import Any, cast

from qpool._audit.baselines import FORMAT, VERSION, BaselineSource
from qpool._audit.gate import failures_of
from qpool._audit.presentation import wording
from qpool._audit.results import AuditResults, FailOn
from qpool._core.errors import needing
from qpool._core.floats import in_standard_floats
from qpool._core.results import Table, Tabular, as_plain
from qpool._io.writing import StrPath, replacing


class AuditReport(Tabular, AuditResults):
    """What `audit` found in a model. It prints as a table, in a notebook too.

    Attributes
    ----------
    model : str
        The model's path, or a label if it was given in memory.
    home : str
        The runtime that the targets were compared with.
    targets : tuple of str
        The runtimes that it was checked on.
    layers : tuple of LayerAudit
        Its pooling nodes, in graph order.
    other_reductions : int
        How many of its reductions are not pools, such as a layer normalization's.
    home_processor : str
        The processor that the reference runtime stands for.
    effects : mapping of str to Effect
        What each target does to the model's output, by name. Empty without inputs.
    notes : tuple of str
        What to know of the whole run.
    samples : int
        How many samples of the user's the model ran on.
    versions : mapping of str to str
        For each runtime whose installed library was asked or run, that library and its version.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "model.onnx")
    >>> report = qpool.audit("model.onnx", ["torch"])
    >>> report.passes(), report.to_dict()["home"]
    (True, 'onnxruntime')
    """

    @in_standard_floats
    def passes(self, fail_on: FailOn = "bias", baseline: BaselineSource | None = None) -> bool:
        """Say whether nothing fails. `failures` lists what does.

        Parameters
        ----------
        fail_on : {"any", "bias", "wrong", "refused"}, default "bias"
            The best grade that fails. "any" fails on all but "same", and on a warning. "unknown"
            fails at every level but "refused". A node that was not checked, and an error on the
            reference runtime, fail at every level.
        baseline : str, path, dict or list of dict, optional
            An earlier audit: what `to_dict` or `--json` gave, or a file of it. A finding does not
            fail if that has the same file name, reference runtime, node, layer and target, with no
            better a grade.
        """
        return not self.failures(fail_on, baseline)

    @in_standard_floats
    def failures(
        self, fail_on: FailOn = "bias", baseline: BaselineSource | None = None
    ) -> list[str]:
        """List what fails, a line for each, with the node, the target, the grade and the reason.

        Parameters
        ----------
        fail_on : {"any", "bias", "wrong", "refused"}, default "bias"
            As for `passes`.
        baseline : str, path, dict or list of dict, optional
            As for `passes`.
        """
        return failures_of(self, fail_on, baseline)

    @in_standard_floats
    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types, as `qpool audit --json` prints it."""
        document = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "home": self.home,
            "fine": self.passes("any"),
            "layers": self.layers,
            "versions": self.versions,
            "other_reductions": self.other_reductions,
            "grades": {target: self.grade_of(target) for target in self.targets},
            "effects": self.effects,
            "samples": self.samples,
            "notes": self.notes,
        }
        return cast("dict[str, Any]", as_plain(document))

    @in_standard_floats
    def save_html(
        self, path: StrPath, *, fail_on: FailOn = "bias", baseline: BaselineSource | None = None
    ) -> None:
        """Write the report as one page, with no script and no outside file.

        It needs the extra `report`.

        Parameters
        ----------
        path : str or path
            The file to write.
        fail_on : {"any", "bias", "wrong", "refused"}, default "bias"
            As for `passes`. The page says whether the audit passes.
        baseline : str, path, dict or list of dict, optional
            As for `passes`.
        """
        with needing("report"):
            from qpool._audit.presentation.page import render
        page = render(self, fail_on, baseline)
        with replacing(path) as file:
            file.write(page.encode())

    def _table(self) -> Table:
        names, rows = wording.layer_names(self), []
        for grade in wording.WORST_FIRST:
            if targets := [each for each in self.targets if self.grade_of(each) == grade]:
                layers = [
                    name
                    for name, layer in zip(names, self.layers, strict=True)
                    if any(layer.grade_on(target) == grade for target in targets)
                ]
                rows.append([grade, ", ".join(targets), wording.covered(self, layers, 2)])
        outcome = f"It {'passes' if self.passes() else 'fails'} at fail_on='bias'."
        notes = [wording.ONLY_POOLS, outcome]
        return Table(wording.headline(self), ["grade", "targets", "layers"], rows, notes)
