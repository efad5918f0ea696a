"""Records where Arm's Vela compiler places a pooling operator: on the NPU, or on the CPU.

python record_ethos_u.py [ethos-u55] [ethos-u85]
"""

from __future__ import annotations

import re
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema
from corpus import Case, Corpus
from drawing import Rng
from drawing_ethos_u import draw
from ethosu.vela import vela
from isolation import Rejected, in_child, printed_so_far
from models_tflite import build, output_shape, with_pooled_axes
from recording import tidy, write_corpus

ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}
CASES = 400
SECONDS_ALLOWED = 120


def compile_model(path: Path, accelerator: str) -> bytes:
    """The model that Vela makes of this one. It raises `Rejected` if Vela makes none."""
    arguments = [str(path), "--accelerator-config", accelerator, "--output-dir", str(path.parent)]
    try:
        exit_code = vela.main(arguments)
    except Exception as error:  # its compiled part raises several kinds
        raise Rejected(str(error)) from error
    finally:
        sys.stdout.flush()
    if exit_code:
        raise Rejected(printed_so_far().split("Error: ", 1)[-1])
    return path.with_name(f"{path.stem}_vela.tflite").read_bytes()


def is_on_npu(compiled: bytes) -> bool:
    """Whether there are operators, and each is the custom one that holds the NPU's commands."""
    model = schema.ModelT.InitFromPackedBuf(compiled, 0)
    codes = [model.operatorCodes[op.opcodeIndex] for op in model.subgraphs[0].operators or []]
    return {code.customCode for code in codes} == {b"ethos-u"}


def verdict_of(case: Case, accelerator: str) -> Case:
    shape = output_shape(case)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.tflite")
        path.write_bytes(build(case, shape))
        state, value, log = in_child(partial(compile_model, path, accelerator), SECONDS_ALLOWED)
    if state == "crashed":
        if value == "SIGALRM":
            raise TimeoutError(f"Vela took over {SECONDS_ALLOWED} seconds for {case}")
        return {"accepted": True, "undefined": f"crash: {value} in Vela"}
    if state == "rejected":
        return {"accepted": False, "error": tidy(f"no model: {value}")}
    if is_on_npu(value):
        return {"accepted": True, "result_shape": with_pooled_axes(shape)}
    found = re.search(r"Reason: (.*)", log)
    reason = found[1] if found else "no reason given"
    return {"accepted": False, "error": tidy(f"CPU: {reason}")}


def fill(corpus: Corpus, rng: Rng, accelerator: str) -> None:
    for _ in range(CASES):
        case = draw(rng)
        corpus.add({**case, **verdict_of(case, accelerator)})


def main() -> None:
    for name in sys.argv[1:] or ACCELERATORS:
        if name not in ACCELERATORS:
            sys.exit(f"unknown runtime {name!r}: choose from {', '.join(ACCELERATORS)}")
        accelerator = ACCELERATORS[name]
        release = version("ethos-u-vela")
        how = f"ethos-u-vela {release}, {accelerator}, default options, verdicts only"
        write_corpus(name, how, partial(fill, accelerator=accelerator))


if __name__ == "__main__":
    main()
