"""Run as a script by `asking.py`, in a folder with model.onnx. It imports nothing of qpool's.

It writes ONNX Runtime's version to answers.jsonl, and then each named session's error or null.
"""

import json
import sys

_FATAL_ONLY = 4  # as a log level


def _load_each(sessions: list[str]) -> None:
    import onnxruntime  # type: ignore[import-untyped]

    onnxruntime.disable_telemetry_events()
    with open("answers.jsonl", "w", buffering=1, encoding="utf-8") as answers:
        print(json.dumps(onnxruntime.__version__), file=answers)
        for session in sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
            options.optimized_model_filepath = f"{session}.onnx"
            options.add_session_config_entry("session.disable_prepacking", "1")
            # The Arm build keeps int8 as int8, and has no blocked layout.
            options.add_session_config_entry("session.qdqisint8allowed", str(int(session == "arm")))
            disabled = ["NchwcTransformer"] if session == "arm" else []
            if session == "unoptimized":
                options.graph_optimization_level = (
                    onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                )
            try:
                onnxruntime.InferenceSession(
                    "model.onnx", options, ["CPUExecutionProvider"], disabled_optimizers=disabled
                )
            except Exception as error:  # its errors have no closer base
                print(json.dumps(str(error)), file=answers)
            else:
                print("null", file=answers)


if __name__ == "__main__":
    _load_each(sys.argv[1:])
