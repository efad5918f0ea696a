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

from qpool._core.arguments import as_bool, as_instance
from qpool._core.errors import InputTypeError, InputValueError
from qpool.torch._modules import KINDS


def capture(
    model: nn.Module, batches: Any, *, dequantize: bool = False
) -> Iterator[dict[str, torch.Tensor]]:
    """Run a model, and yield what each of its pooling modules reads.

    The model runs in evaluation mode and without gradients. It has its own mode back, and no hook,
    whenever a batch has been yielded or has failed. A pool that is called as a function, such as
    `torch.nn.functional.max_pool2d`, is not seen.

    Parameters
    ----------
    model : torch.nn.Module
        A model with at least one pooling module.
    batches : iterable, such as a DataLoader, or one tensor
        Each batch is a tensor or an array, a tuple or a list, or a mapping. Of a tuple, the model
        gets as many first parts as its `forward` requires. Of a mapping, it gets the entries that
        `forward` names, or else the only one that holds floats in three or more axes.
    dequantize : bool, default False
        Whether to give quantized inputs as real values in float32, which calibration needs.

    Returns
    -------
    iterator of dict of str to torch.Tensor
        For each batch, a copy on the CPU of each pool's input, channels first, by the module's
        name. A module's second call has the name "NAME#2", and so on.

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
    pools = {name: each for name, each in model.named_modules() if isinstance(each, tuple(KINDS))}
    if not pools:
        raise InputValueError(
            "the model has no pooling module to hook: a pool that is called as a function is not "
            "seen, nor one in a scripted or exported model"
        )
    if isinstance(batches, torch.Tensor | np.ndarray | Mapping):
        batches = [batches]
    if isinstance(batches, str | bytes) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InputTypeError(f"batches must be a tensor or an iterable, not {batches!r}")
    return (_pool_inputs(model, pools, batch, dequantize) for batch in batches)


def _pool_inputs(
    model: nn.Module, pools: dict[str, nn.Module], batch: Any, dequantize: bool
) -> dict[str, torch.Tensor]:
    """Run one batch, and leave the model as it was."""
    inputs: dict[str, torch.Tensor] = {}
    calls: Counter[str] = Counter()

    def keep(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = (*args, *kwargs.values())[0].detach()
        if dequantize and tensor.is_quantized:
            tensor = tensor.dequantize()
        calls[name] += 1
        key = name if calls[name] == 1 else f"{name}#{calls[name]}"
        inputs[key] = tensor.cpu().clone()  # a later operator may work in place

    args, kwargs = _arguments(model, batch)
    with ExitStack() as undo, torch.no_grad():
        # In training mode, a batch norm would learn from the batch. Exported parts refuse eval().
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for name, module in pools.items():
            hook = module.register_forward_pre_hook(partial(keep, name), with_kwargs=True)
            undo.callback(hook.remove)
        model(*args, **kwargs)
    return inputs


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
