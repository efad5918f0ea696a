"""What `fix_model` changed, and what it could not."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from qpool._audit.results import AuditReport
from qpool._core.errors import InputValueError
from qpool._io.documents import as_plain
from qpool._io.writing import StrPath, replacing

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class ScaleChange:
    """A pool whose output scale `fix_model` changed.

    Attributes
    ----------
    name : str
        The node's name.
    old_scale, out_scale : float
        Its output scale before, and now.
    notes : tuple of str
        What else changed with it, in plain words.

    Examples
    --------
    >>> qpool.ScaleChange("head", 0.125, 0.126).name
    'head'
    """

    name: str
    old_scale: float
    out_scale: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class FixedModel:
    """A copy of a model with proved output scales, as `fix_model` gives it.

    Attributes
    ----------
    model : onnx.ModelProto
        The copy. It equals the original if there are no `changes`.
    changes : tuple of ScaleChange
        The pools that have a new scale, in graph order.
    unfixed : tuple of (str, str)
        The name of each pool that still fails the audit, and why it was left.
    report : AuditReport
        The audit of the copy, on the target.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> fixed = qpool.fix_model(onnx.parser.parse_model(text), "torch")
    >>> fixed.changes, fixed.unfixed, fixed.report.passes()
    ((), (), True)
    >>> fixed.save("fixed.onnx")
    """

    model: ModelProto = field(repr=False)
    changes: tuple[ScaleChange, ...]
    unfixed: tuple[tuple[str, str], ...]
    report: AuditReport = field(repr=False)
    _sources: tuple[Path, ...] = field(default=(), repr=False)

    def save(self, path: StrPath) -> None:
        """Write the copy as one file, whole or not at all.

        Parameters
        ----------
        path : str or path
            The file to write. It may not be the original, nor hold the original's external data.
        """
        from qpool.models._onnx.whole import external_files

        if Path(path).suffix.lower() == ".tflite":
            raise InputValueError(f"the copy is an ONNX model, so it cannot be saved as {path}")
        if external := external_files(self.model):
            raise InputValueError(
                f"the copy would lack the data in {min(external)!r}: give fix_model the model by "
                "its path, or load it with its external data"
            )
        sources = [source for source in self._sources if source.exists()]
        if Path(path).exists() and any(map(Path(path).samefile, sources)):
            raise InputValueError(f"{path} is an input too, and would be lost: use another name")
        with replacing(path) as file:
            file.write(self.model.SerializeToString())

    def to_dict(self) -> dict[str, Any]:
        """The changes, what was left, and the copy's audit, in JSON's types."""
        document = {
            "changes": [asdict(change) for change in self.changes],
            "unfixed": [{"name": name, "reason": reason} for name, reason in self.unfixed],
            "audit": self.report.to_dict(),
        }
        return cast("dict[str, Any]", as_plain(document))
