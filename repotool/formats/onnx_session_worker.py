"""The child process in which ONNX Runtime opens graphs. It answers each pickled request with a line of JSON."""

import json
import pickle
import sys
from contextlib import suppress
from typing import Any

_MEMORY_LIMIT = 4 << 30  # Folding a constant allocates whatever the graph asks for.
_LOG_FATAL = 4


def _outputs(session: Any) -> dict[str, tuple[str, list[int | str | None]]]:
    return {tensor.name: (tensor.type, tensor.shape) for tensor in session.outputs_meta}


def _open(ort: Any, model: bytes, level: str) -> dict[str, Any]:
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_FATAL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    report: dict[str, Any] = {"version": ort.__version__}
    # The public class takes both steps at once, and gives no shapes for a graph that only a GPU has the kernels for.
    try:
        session = ort.capi.onnxruntime_pybind11_state.InferenceSession(options, model, False, False)
        report["unoptimized"] = _outputs(session)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
        return report | {"error": str(error)}
    try:
        session.initialize_session(["CPUExecutionProvider"], [{}], set())
    except Exception as error:
        report["error"] = str(error)
    return report | {"outputs": _outputs(session)}


def main() -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = _MEMORY_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _MEMORY_LIMIT)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError):
        while True:
            print(json.dumps(_open(onnxruntime, *pickle.load(sys.stdin.buffer))), flush=True)


if __name__ == "__main__":
    main()
