"""The real inputs of a PyTorch model's pools."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qpool._core.arguments import as_bool, as_instance
from qpool._core.config import PoolConfig
from qpool._core.errors import InputError, InputTypeError, InputValueError
from qpool.torch._calls import PoolCall, pool_call
from qpool.torch._modules import KINDS, config_of

_POOL_MODULES = tuple(KINDS)
_SCRIPTED = "TorchScript hides any pool: capture the module from before it was scripted or traced"


class PoolInputs(dict[str, torch.Tensor]):
    """What a model's pools read in one pass: a dict of tensors, by name, in the order of the calls.

    Attributes
    ----------
    configs : dict of str to PoolConfig
        The configuration of each pool that qpool can express.
    problems : dict of str to str
        The reason for each other pool, whose input is kept all the same. A scripted part of the
        model is listed too, with no input, since its pools cannot be seen.

    Examples
    --------
    >>> import qpool.torch, torch
    >>> model = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.LPPool2d(3, 2))
    >>> (inputs,) = qpool.torch.capture(model, torch.ones(1, 3, 8, 8))
    >>> inputs.problems
    {'1': 'qpool lacks norm_type=3: it takes 1 or 2'}
    """

    def __init__(self) -> None:
        super().__init__()
        self.configs: dict[str, PoolConfig] = {}
        self.problems: dict[str, str] = {}


def capture(model: nn.Module, batches: Any, *, dequantize: bool = False) -> Iterator[PoolInputs]:
    """Run a model, and yield what each of its pools reads.

    A pool is a pooling module, a call of a function such as `torch.nn.functional.max_pool2d`, or a
    `mean` or an `amax` over the plane. The model runs in evaluation mode and without gradients. It
    has its own mode back, and no hook, whenever a batch has been yielded or has failed.

    Parameters
    ----------
    model : torch.nn.Module
        A model with at least one pool. It may be exported, but not scripted.
    batches : iterable, such as a DataLoader, or one tensor
        Each batch is a tensor or an array, a tuple or a list, or a mapping. Of a tuple, the model
        gets as many first parts as its `forward` requires. Of a mapping, it gets the entries that
        `forward` names, or else the only one that holds floats in three or more axes.
    dequantize : bool, default False
        Whether to give quantized inputs as real values in float32, which calibration needs.

    Returns
    -------
    iterator of PoolInputs
        For each batch, a dict with a copy on the CPU of each pool's input, channels first. A module
        has its own name, and a function that of its caller, as in "block.avg_pool2d()". A second
        call has the name "NAME#2", and so on.

    Examples
    --------
    >>> import qpool.torch, torch
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.MaxPool2d(2))
    >>> loader = [(torch.ones(4, 3, 10, 10), "labels")]
    >>> [inputs["1"].shape for inputs in qpool.torch.capture(model, loader)]
    [torch.Size([4, 8, 8, 8])]
    """
    as_instance(model, nn.Module, "model")
    dequantize = as_bool(dequantize, "dequantize")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputValueError(_SCRIPTED)
    if isinstance(batches, torch.Tensor | np.ndarray | Mapping):
        batches = [batches]
    if isinstance(batches, str | bytes) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InputTypeError(f"batches must be a tensor or an iterable, not {batches!r}")
    return (_pool_inputs(model, batch, dequantize) for batch in batches)


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Keeps the pools' inputs in one pass. Hooks tell it which module is running."""

    def __init__(self, dequantize: bool) -> None:
        self.inputs = PoolInputs()
        self._dequantize = dequantize
        self._calls: Counter[str] = Counter()
        self._running: list[tuple[str, nn.Module | None]] = [("", None)]

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._running.append((name, module))
        if isinstance(module, _POOL_MODULES):
            self._keep(name, PoolCall((*args, *kwargs.values())[0], partial(config_of, module)))

    def leave(self, module: nn.Module, *_: Any) -> None:
        if self._running[-1][1] is module:  # an earlier hook may have raised before `enter`
            self._running.pop()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        path, module = self._running[-1]
        function = getattr(func, "__name__", "").partition(".")[0]  # without an ATen overload
        result = func(*args, **kwargs)  # first, so that PyTorch is the one to refuse a bad call
        if not isinstance(module, _POOL_MODULES) and (call := pool_call(function, args, kwargs)):
            self._keep(f"{path}.{function}()" if path else f"{function}()", call)
        return result

    def _keep(self, name: str, call: PoolCall) -> None:
        tensor = call.input.detach()
        if self._dequantize and tensor.is_quantized:
            tensor = tensor.dequantize()
        self._calls[name] += 1
        key = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        self.inputs[key] = tensor.cpu().clone()  # a later operator may work in place
        try:
            self.inputs.configs[key] = call.config()
        except InputError as error:
            self.inputs.problems[key] = str(error)


def _pool_inputs(model: nn.Module, batch: Any, dequantize: bool) -> PoolInputs:
    """Run one batch, and leave the model as it was."""
    recorder = _Recorder(dequantize)
    args, kwargs = _arguments(model, batch)
    with ExitStack() as undo, torch.no_grad():
        for name, module in model.named_modules():
            # In training mode, a batch norm would learn from the batch. Exported parts refuse eval.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if not isinstance(module, torch.jit.ScriptModule):
                enter = partial(recorder.enter, name)
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
            elif not any(name.startswith(f"{outer}.") for outer in recorder.inputs.problems):
                recorder.inputs.problems[name] = _SCRIPTED
        with recorder:
            model(*args, **kwargs)
    has_pool_module = any(isinstance(module, _POOL_MODULES) for module in model.modules())
    if not recorder.inputs and not has_pool_module:
        unseen = "".join(f". In {name}, {_SCRIPTED}" for name in recorder.inputs.problems)
        raise InputValueError(f"the model has no pooling module, and called no pool{unseen}")
    return recorder.inputs


def _arguments(model: nn.Module, batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """The parts of a batch that the model takes. The rest are labels."""
    parameters = inspect.signature(model.forward).parameters
    if isinstance(batch, Mapping):
        named = {key: _for_model(model, part) for key, part in batch.items() if key in parameters}
        return ([], named) if named else ([_for_model(model, _only_images(batch))], {})
    parts = batch if isinstance(batch, list | tuple) else [batch]
    required = sum(
        each.default is each.empty
        and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        for each in parameters.values()
    )
    if len(parts) < max(required, 1):
        raise InputValueError(
            f"a batch has {len(parts)} parts, and the model takes {', '.join(parameters)}"
        )
    return [_for_model(model, part) for part in parts[: max(required, 1)]], {}


def _only_images(batch: Mapping[Any, Any]) -> Any:
    found = [
        part
        for part in batch.values()
        if getattr(part, "ndim", 0) >= 3 and "float" in str(part.dtype)
    ]
    if len(found) != 1:
        raise InputValueError(
            f"a batch has the keys {', '.join(map(repr, batch))}, and the model's forward names "
            "none of them: choose its input, as in (batch[key] for batch in batches)"
        )
    return found[0]


def _for_model(model: nn.Module, part: Any) -> Any:
    """A copy of a tensor or an array, on the model's device, which the model may overwrite."""
    if isinstance(part, np.ndarray):
        part = torch.from_numpy(part.copy())
    if not isinstance(part, torch.Tensor):
        return part
    return part.detach().to(next(model.parameters(), part).device, copy=True)
