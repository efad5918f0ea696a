"""Other libraries' pooling on NHWC data, each prepared once and called from Python at its best."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from peers.case import Case, Peer, Unsupported, after, aligned, is_right, reference
from peers.litert import litert
from peers.onednn import onednn
from peers.ort import onnxruntime
from peers.pytorch import pytorch
from peers.vino import openvino

BUILDERS: dict[str, Callable[[Case], Peer]] = {
    "onednn": onednn,
    "torch": partial(pytorch, engine="x86"),
    "qnnpack": partial(pytorch, engine="qnnpack"),
    "ort": onnxruntime,
    "litert": partial(litert, xnnpack=False, mean=False),
    "xnnpack": partial(litert, xnnpack=True, mean=False),
    "litert-mean": partial(litert, xnnpack=False, mean=True),
    "xnnpack-mean": partial(litert, xnnpack=True, mean=True),
    "openvino": openvino,
}


def prepare(case: Case) -> tuple[dict[str, Peer], list[str]]:
    """Return the peers that compute ``case`` correctly, and the names of those that do not."""
    expected = cache(partial(reference, case))
    right, wrong = {}, []
    for name, build in BUILDERS.items():
        try:
            peer = build(case)
        except Unsupported:
            continue
        case.out.fill(0)
        if is_right(case, peer.result(), expected(peer.pads or case.layer.pads)):
            right[name] = peer
        else:
            wrong.append(name)
    return right, wrong


def memory_floor(case: Case) -> Peer:
    """NumPy's stand-in for the physical limit: scan the input's size, fill the output."""
    scan = aligned((case.x.nbytes,), np.bool_).argmax  # all False, so it reads everything
    fill = case.out.reshape(-1).view(np.uint8).fill

    def run() -> None:
        scan()
        fill(0)

    return Peer(run, after(run, lambda: case.out))
