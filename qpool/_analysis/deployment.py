"""A layer, or a model's node, as one runtime runs it: what every tool takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._analysis.equivalence import Equivalence, decide
from qpool._core.arguments import Array, as_array, as_bool, as_instance
from qpool._core.config import PoolConfig
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.ops import Lowering
from qpool._core.status import Status
from qpool._core.tensor import QuantParams, TensorInfo, scales_of, zero_points_of
from qpool._execution.chain import Chain, have_same_windows
from qpool._execution.converting import converted
from qpool._execution.ops import BoundOp
from qpool._execution.reviewing import ordered_status
from qpool.models import PoolingNode
from qpool.runtimes import Runtime, defects


class Deployment(Chain):
    """A layer, or a model's node, as one runtime runs it: a chain of ops.

    A runtime that reads the model's format lowers the node by itself. Any other gets the layer as a
    model converter would write it. Unlike a `PoolingLayer`, a deployment can be made for a layer
    that the runtime refuses. It serves in place of a runtime in `compare`, `explain`, `identify`,
    `equivalent` and `golden_vectors`.

    Parameters
    ----------
    spec : LayerSpec or PoolingNode
        The layer, or a node that `qpool.models.read` lists without a `problem`.
    runtime : str or Runtime, default "exact"
        The runtime that is to run it.
    convert : bool, optional
        Whether to rewrite the layer in the runtime's own terms, such as its layout, and to add a
        pad or a requantize op where it needs one. The default is True for a node, and else False.

    Attributes
    ----------
    spec : LayerSpec
        The layer as it was given.
    node : PoolingNode or None
        The node, if one was given.
    runtime : Runtime
        The runtime.
    ops : tuple
        What runs, in order. Each op has a `role`, a `src`, a `dst` and a method `run`. The roles
        are "transpose", "pad", "reduce", "requantize", "factor", "shift" and "clamp".
    converted : LayerSpec
        The layer of the first reduce.
    translations : tuple of str
        What converting changed, and each op that it added, in words.
    notes : tuple of str
        For a runtime that reads the model's format, what it does with the node.
    status : Status
        The runtime's verdict on all the ops.
    dst : TensorInfo or None
        The output, in the runtime's layout. None if the layer cannot run.
    unknown : str or None
        If the runtime runs the layer and its bytes are not known, a sentence that says why.
    caveat : str or None
        If the bytes of some inputs are only bounded, a sentence that says why. `run` refuses those.

    Examples
    --------
    >>> x = np.arange(4, dtype=np.float32).reshape(1, 2, 2, 1)
    >>> spec = qpool.LayerSpec(qpool.TensorInfo(x.shape, x.dtype), qpool.PoolConfig("max", 2))
    >>> deployed = qpool.Deployment(spec, "onnxruntime", convert=True)
    >>> bool(deployed.status), [op.role for op in deployed.ops]
    (True, ['transpose', 'reduce', 'transpose'])
    >>> deployed.run(x).item()
    3.0
    """

    spec: LayerSpec
    node: PoolingNode | None
    runtime: Runtime
    ops: tuple[BoundOp, ...]
    converted: LayerSpec
    translations: tuple[str, ...]
    notes: tuple[str, ...]
    status: Status
    dst: TensorInfo | None

    @in_standard_floats
    def __init__(
        self,
        spec: LayerSpec | PoolingNode,
        runtime: str | Runtime = "exact",
        *,
        convert: bool | None = None,
    ) -> None:
        if not isinstance(spec, LayerSpec | PoolingNode):
            kind = type(spec).__name__
            raise InputTypeError(f"spec must be a LayerSpec or a PoolingNode, not a {kind}")
        node = self.node = spec if isinstance(spec, PoolingNode) else None
        layer, runtime = spec.spec if isinstance(spec, PoolingNode) else spec, runtimes.get(runtime)
        self._converts = node is not None if convert is None else as_bool(convert, "convert")
        self.is_native = bool(
            node and node.graph and node.steps and node.graph.format in runtime.formats
        )
        if node and self.is_native:
            ways = [Chain(layer, runtime, each) for each in _lowerings(runtime, node)]
        else:
            ways = [converted(layer, runtime) if self._converts else Chain(layer, runtime)]
        for way in ways if self.is_native else ():
            _check_output(way)
        first, *others = sorted(ways, key=lambda way: not way.status)
        vars(self).update(vars(first))  # this is that chain, whose ops need no second review
        self.origin = node.operators if node and self.is_native else None
        self.notes = tuple(first.lowering.notes) if first.lowering else ()
        self.converted = self.pools[0].operator
        if self.status:
            self._add_doubts(others)
        self.dst = self.out if self.status else None

    def _add_doubts(self, others: Sequence[Chain]) -> None:
        """Claim only what holds for every way in which the runtime may run the node."""
        doubts = [self.node.unmodelled] if self.node and self.node.unmodelled else []
        problems = list(self.status.problems)
        if all(way.status and have_same_windows(self, way, and_divisors=True) for way in others):
            self.alternatives = tuple(others)
            problems += [problem for way in others for problem in way.status.problems]
        else:
            doubts.append(
                "a pool that it may run in several ways, with more than rounding at stake"
            )
        problems += [defects.not_modelled(self.runtime, doubt) for doubt in doubts]
        self.status = ordered_status(problems, self.status.accepted)

    def __repr__(self) -> str:
        return f"<Deployment of {self.spec.config} on {self.runtime.name}>"

    def with_spec(self, spec: LayerSpec) -> Deployment:
        """Deploy another layer in the same way, such as this one with other sizes or scales.

        Parameters
        ----------
        spec : LayerSpec
            The new layer.
        """
        if spec == self.spec:
            return self
        layer = self.node.with_spec(spec) if self.node else spec
        return Deployment(layer, self.runtime, convert=self._converts)

    @in_standard_floats
    def run(self, x: Any) -> Array | tuple[Array, Array]:
        """Pool an array as the runtime does.

        Parameters
        ----------
        x : array_like
            Any number of images, as `spec.src` describes them.

        Returns
        -------
        ndarray, or a pair of them
            The output in the layout of `spec`; with `spec.return_indices`, the indices too.

        Raises
        ------
        InputError
            If `status` is false, or indices are asked of a layer that converting has changed.
        NotModelledError
            If the bytes are not known for the layer, or for this input.
        """
        self.require_bytes()
        x, src = as_array(x), self.spec.src
        if x.shape[1:] != src.shape[1:]:
            raise InputValueError(f"the layer takes shape {src.shape} in any batch, not {x.shape}")
        if x.dtype.newbyteorder("=") != src.dtype:
            raise InputValueError(f"the layer takes {src.dtype}, and x is {x.dtype}")
        outputs = self.outputs(x)
        if self.spec.return_indices:
            return outputs["output"], outputs["indices"]
        return outputs["output"]

    @in_standard_floats
    def equivalent(self, other: Deployment) -> Equivalence:
        """Prove that another deployment agrees on all inputs, or find one on which they differ.

        Parameters
        ----------
        other : Deployment
            One of the same layer.
        """
        if as_instance(other, Deployment, "other").spec != self.spec:
            raise InputValueError("the two deployments are of different layers")
        return decide(self, other)


Target = str | Runtime | Deployment
Targets = Target | Iterable[Target]


def _lowerings(runtime: Runtime, node: PoolingNode) -> list[Lowering]:
    lowerings = runtime.lower(node)
    is_list = isinstance(lowerings, Sequence) and len(lowerings) > 0
    if not is_list or not all(isinstance(each, Lowering) for each in lowerings):
        raise InputTypeError(f"{runtime.name}'s lower must return a list of Lowering")
    return list(lowerings)


def _check_output(chain: Chain) -> None:
    """Refuse a runtime's ops that end in another tensor than the node's."""
    if not (chain.status and chain.lowering and chain.lowering.ops):
        return
    out, spec = chain.out, chain.spec
    quant = spec.out_quant or (spec.src.quant if spec.result_dtype.kind != "f" else None)
    ours = chain.out_layout == "NC", spec.result_dtype, scales_of(quant), zero_points_of(quant)
    if (out.layout == "NC", out.dtype, scales_of(out.quant), zero_points_of(out.quant)) != ours:
        raise InputValueError(
            f"{chain.name}'s ops end in {out}, which is not the node's output: end them with the "
            "last op of node.as_one_pool()"
        )


def deploy(spec: LayerSpec, target: Target, convert: bool) -> Deployment:
    """The layer on a runtime. A deployment given in its place keeps its node and its conversion."""
    convert = as_bool(convert, "convert")
    if not isinstance(target, Deployment):
        return Deployment(spec, target, convert=convert)
    if convert and not target._converts:
        target = Deployment(target.node or target.spec, target.runtime, convert=True)
    return target.with_spec(spec)


def deploy_on_each(spec: LayerSpec, targets: Targets, convert: bool) -> dict[str, Deployment]:
    """The layer on each of some runtimes, groups or deployments, by name."""
    is_one = isinstance(targets, str) or not isinstance(targets, Iterable)
    entries: list[Any] = [targets] if is_one else list(targets)  # type: ignore[arg-type]
    given = {each.name: each for each in entries if isinstance(each, Deployment)}
    chosen = runtimes.select(
        each.runtime if isinstance(each, Deployment) else each for each in entries
    )
    return {each.name: deploy(spec, given.get(each.name, each), convert) for each in chosen}


@in_standard_floats
def equivalent(
    src: TensorInfo,
    config: PoolConfig,
    a: Target,
    b: Target,
    *,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    convert: bool = False,
) -> Equivalence:
    """Prove that runtimes `a` and `b` agree on all inputs, or find one on which they differ.

    Parameters
    ----------
    src : TensorInfo
        The input. Its batch size may be unknown.
    config : PoolConfig
        The operation and its window.
    a, b : str, Runtime or Deployment
        The two runtimes.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype_like, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether the layer is a max that also gives indices. A runtime may refuse that. The indices
        themselves are not compared.
    convert : bool, default False
        Whether each runtime gets the layer as a model converter would write it.

    Returns
    -------
    Equivalence
        True only if they are proved equal.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 9, 9, 8), "int8", quant=qpool.QuantParams(0.5))
    >>> print(qpool.equivalent(src, qpool.PoolConfig("avg", 3), "exact", "tflite"))
    equal: they agree on every reachable sum, divisor and channel
    """
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    return decide(deploy(spec, a, convert), deploy(spec, b, convert))
