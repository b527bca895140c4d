"""For each rule: words from the advice that its first case gets, and the edits that do what they say."""

import shutil

from tests.support.language_models import write_config_only
from tests.support.model_files import write_dense, write_dense_with_external_data
from tests.support.repositories import PYTHON, SCRIPT, X, Y, ensemble, python_model, step, write_tree
from tests.validate.config_cases import DECOUPLED, SAMPLE, SQUARE, SQUARE_ENDS, TWO_INPUTS
from tests.validate.file_cases import ONNX, described_plan
from tests.validate.llm_cases import parameters, vllm

CONFIG, OUTER, ARGUMENTS = "m/config.pbtxt", "e/config.pbtxt", "m/1/model.json"


def swap(old, new, file=CONFIG):
    def edit(root):
        text = (root / file).read_bytes().decode()
        assert old in text
        (root / file).write_bytes(text.replace(old, new).encode())

    return edit


def add(text, file=CONFIG):
    return lambda root: (root / file).write_text(f"{(root / file).read_text()}\n{text}\n")


def put(files):
    return lambda root: write_tree(root, files)


def move(old, new):
    def edit(root):
        (root / new).parent.mkdir(exist_ok=True)
        (root / old).rename(root / new)

    return edit


def remove(name):
    return lambda root: shutil.rmtree(root / name) if (root / name).is_dir() else (root / name).unlink()


EXPORT_AGAIN = put({"m/1/model.onnx": write_dense})
BUILD_AGAIN = put({"m/1/model.plan": described_plan})
Z = Y.replace('"y"', '"passed"').replace("[ 3", "[ 4")

ADVICE = {
    "syntax-error": ("Add the missing '}'", add("}")),
    "wrong-encoding": ("UTF-8 without a BOM", swap("\ufeff", "")),
    "invalid-character": ('Write "m"', swap("\u201cm\u201d", '"m"')),
    "unknown-field": ("Did you mean 'data_type'?", swap("datatype", "data_type")),
    "invalid-value": ("Did you mean 'TYPE_FP32'?", swap("TYPE_FLOAT32", "TYPE_FP32")),
    "duplicate-field": ("Keep one", swap("max_batch_size: 4", "")),
    "unfilled-placeholder": ("Replace it with a value", swap("${delay}", "100")),
    "quoted-placeholder": ("Fill it in", swap("${dir}", "/data")),
    "duplicate-key": ("correct its key", swap('"a" value: "2"', '"b" value: "2"')),
    "limit-exceeded": ("the right file", put({CONFIG: PYTHON})),
    "unknown-code": ("Did you mean 'no-dynamic-batching'?", swap("-batch]", "-batching]")),
    "hidden-settings": ("LF or CRLF", swap("\r", "\n")),
    "stray-folder": ("Move it out", remove(".git")),
    "unreadable-path": ("remove the link", remove("m/loop")),
    "name-mismatch": ('Write name: "m"', swap('"other"', '"m"')),
    "misnamed-config": ("Rename config.pdtxt to m/config.pbtxt", move("m/config.pdtxt", CONFIG)),
    "missing-config": ("Write one", put({CONFIG: ONNX + X + Y})),
    "no-version": ("1/\n      model.py", move("m/model.py", "m/1/model.py")),
    "missing-version": ("remove the number", swap("1, 2", "1")),
    "ignored-version": ("a plain number", move("m/v2", "m/2")),
    "missing-model-file": ('write default_model_filename: "main.py"', add('default_model_filename: "main.py"')),
    "missing-gpu-file": ("Add the file", put({"m/1/ada.py": SCRIPT})),
    "missing-labels": ("beside config.pbtxt", put({"m/l.txt": "a\nb\n"})),
    "label-count": ("one label on each line", swap("c\n", "", "m/l")),
    "label-encoding": ("UTF-8 with LF", put({"m/l": "a\nb\n"})),
    "broken-alternative": ('Write name: "m"', swap('name: "x" #', 'name: "m" #', "m/configs/big.pbtxt")),
    "no-backend": ('Write backend: "python"', add('backend: "python"')),
    "unknown-backend": ('Write backend: "python"', swap("pyhton", "python")),
    "unknown-agent": ("Remove it", put({CONFIG: PYTHON})),
    "not-in-release": ("Remove it", swap("model_metrics { }", "")),
    "platform-mismatch": ('Write backend: "python" instead', swap("platform", "backend")),
    "tensorflow-backend": ("tf2onnx", remove("m/1/model.savedmodel"), EXPORT_AGAIN),
    "invalid-parameter": ("Write yes or no", swap('"true"', '"yes"')),
    "ignored-parameter": ("Did you mean 'EXECUTION_ENV_PATH'?", swap("_PATHS", "_PATH")),
    "refused-on-gpu": ('name: "cuda"', swap('"trt"', '"cuda"')),
    "lfs-pointer": ("git lfs pull", EXPORT_AGAIN),
    "missing-weights": ("Copy weights.bin", put({"m/1/model.onnx": write_dense_with_external_data})),
    "damaged-file": ("export it again", EXPORT_AGAIN),
    "wrong-format": ("Fetch the raw file", EXPORT_AGAIN),
    "invalid-graph": ("Export the model again", EXPORT_AGAIN),
    "invalid-script": ("Correct the syntax", swap("broken(:", "broken(): pass", "m/1/model.py")),
    "no-execute": ("Rename 'excute' to 'execute'", swap("excute", "execute", "m/1/model.py")),
    "missing-environment": ("put it at that path", put({"m/e.tar.gz": "packed"})),
    "auto-complete-conflict": ("Make the two agree", swap("size: 8", "size: 4"), add(X + Y)),
    "incomplete-tensor": ("Add it", swap("dims: 1", "data_type: TYPE_FP32 dims: 1")),
    "invalid-dims": ("-1 for one that varies", swap("2, 0", "2, -1")),
    "invalid-reshape": ("the same product of sizes before", swap("[ -1, 2 ]", "[ 1, 2, -1 ]")),
    "tensorrt-only": ("Remove the field", swap("is_shape_tensor: true", "")),
    "duplicate-tensor": ("remove one", swap(f"{X.strip()} #", "#")),
    "no-tensors": ("List the model's inputs and outputs", add(X + Y)),
    "invalid-batch-io": ("Write TYPE_INT32", swap("TYPE_INT64", "TYPE_INT32")),
    "invalid-batch-size": ("Write max_batch_size: 32", swap("size: 8", "size: 32")),
    "invalid-priority": ("a level in that range", swap("levels: 2", "levels: 2 default_priority_level: 2")),
    "ordering-conflict": ("Remove one of the two", swap("preserve_ordering: true", "")),
    "cache-conflict": ("Remove `response_cache`", swap("response_cache { enable: true }", "")),
    "invalid-metrics": ("histogram_options { buckets:", swap('"f" }', '"f" } histogram_options { buckets: [ 1 ] }')),
    "idle-setting": ("Set max_batch_size", add("max_batch_size: 8")),
    "delay-past-timeout": ("much smaller", swap("microseconds: 9", "microseconds: 1")),
    "no-dynamic-batching": ("add `dynamic_batching { }`", add("dynamic_batching { }")),
    "variable-shape-batching": ("add allow_ragged_batch: true", swap("-1 ]", "-1 ] allow_ragged_batch: true")),
    "long-queue-delay": ("The unit is microseconds", swap("5000000", "5000")),
    "invalid-warmup": ("without the batch axis", swap("[ 1, 4 ]", "[ 4 ]")),
    "idle-warmup": ("Write batch_size: 1", swap("model_warmup {", "model_warmup { batch_size: 1")),
    "risky-warmup": ("`zero_data: true` instead", swap("random_data", "zero_data")),
    "invalid-instance-group": ("Remove gpus", swap("gpus: 0", "")),
    "resource-conflict": ("the same value", swap('"r" }', '"r" global: true }')),
    "no-active-instance": ("Remove `passive`", swap("passive: true", "")),
    "unknown-tensor": ("Did you mean 'x'?", swap('"X"', '"x"')),
    "missing-tensor": ('Add input { name: "z" data_type: TYPE_FP32 dims: [ 4 ] }', add(X.replace('"x"', '"z"'))),
    "type-mismatch": ("Write fp32_false_true in place of int32_false_true", swap("int32_", "fp32_")),
    "shape-mismatch": ("Write dims: [ 4 ]", swap("-1", "4")),
    "batch-axis-in-dims": ("Write dims: [ 4 ]", swap("-1, 4", "4")),
    "cannot-batch": ("max_batch_size: 0, and give whole shapes", swap("size: 8", "size: 0"), swap("[ ", "[ 1, ")),
    "unsupported-tensor": ("Export it with plain tensors", EXPORT_AGAIN),
    "runtime-mismatch": (
        "Write max_batch_size: 0, and give whole shapes: dims: [ -1, 4 ] for 'x', dims: [ 1 ] for 'k'",
        swap("size: 8", "size: 0"),
        swap("[ 4", "[ -1, 4"),
    ),
    "bound-by-order": ("Did you mean 'ids'?", swap('"id"', '"ids"')),
    "batching-off": ("drop the first size", swap("-1, ", ""), add("max_batch_size: 8 dynamic_batching { }")),
    "optimization-off": ("Remove `level`", swap("level: 2", "")),
    "crowded-threads": ("`intra_op_thread_count`", add(parameters(intra_op_thread_count=1))),
    "cold-start": ("Add `model_warmup`", add(f"model_warmup {{ batch_size: 1 inputs {{ {SAMPLE} }} }}")),
    "outside-profile": ("Write max_batch_size: 4", swap("size: 8", "size: 4")),
    "below-profile": ("a batch of 1", BUILD_AGAIN),
    "stale-plan": ("`repotool build-engine` again", BUILD_AGAIN),
    "rtx-plan": ("--runtime tensorrt", BUILD_AGAIN),
    "plan-version": ("that release's TensorRT", swap("10.3.0.26", "10.8.0.43", "m/1/model.plan.json")),
    "invalid-control": ("then the one for true", swap("[ 0 ]", "[ 0, 1 ]")),
    "invalid-state": ("1 in place of each -1", swap("dims: -1 zero", "dims: 1 zero")),
    "incomplete-state": ("`data_type` and `dims`", swap('"a"', '"a" output_name: "b" data_type: TYPE_FP32 dims: 1')),
    "slot-utilization": ("as a fraction", swap(": 50", ": 0.5")),
    "invalid-ensemble": ("Remove it", swap('backend: "python"', "", OUTER)),
    "unconnected-tensor": ("Did you mean 'in'?", swap('"inn"', '"in"', OUTER)),
    "two-producers": (
        "a name of its own",
        swap('"out" } } # <', '"other" } }', OUTER),
        add(Y.replace('"y"', '"other"'), OUTER),
    ),
    "overwritten-input": (
        "a name of its own",
        swap('"in" } } # <', '"passed" } }', OUTER),
        add(Z, OUTER),
    ),
    "ensemble-cycle": ("Break the circle", swap('"z" value: "out"', '"z" value: "in"', OUTER)),
    "unrequestable-output": (
        "pass the tensor through, and make that the output",
        add(Z),
        put(
            ensemble(
                step(writes="y=inner"), step(reads="x=inner", writes="y=out passed=passed"), tensors=SQUARE_ENDS + Z
            )
        ),
    ),
    "unknown-member": ("Did you mean 'm'?", swap('"mm"', '"m"', OUTER)),
    "member-version": ("`model_version: -1`", swap("step {", "step { model_version: -1", OUTER)),
    "member-batch-size": ("max_batch_size: 9 for 'm'", swap("size: 8", "size: 9")),
    "swapped-map": ('Write key: "x" value: "in"', swap('"in" value: "x"', '"x" value: "in"', OUTER)),
    "member-tensor": ("Did you mean 'x'?", swap('"xx"', '"x"', OUTER)),
    "step-mismatch": ("Make the two configs agree", swap("FP16", "FP32")),
    "decoupled-mix": (
        "through the decoupled model too",
        put(python_model(SQUARE + Z + DECOUPLED) | python_model(TWO_INPUTS, "n")),
        put(ensemble(step(writes="y=mid passed=passed"), step("n", "x=mid z=passed"), tensors=SQUARE_ENDS)),
    ),
    "optional-feeds-required": ("or neither", swap("optional: true", "", OUTER)),
    "invalid-engine-file": ("no comma after the last entry", swap('"a",', '"org/name"', ARGUMENTS)),
    "unknown-engine-argument": ("Did you mean 'gpu_memory_utilization'?", swap("isation", "ization", ARGUMENTS)),
    "doubtful-engine-argument": ("Remove it", put(vllm())),
    "invalid-engine-argument": ("such as 0.9", swap("90", "0.9", ARGUMENTS)),
    "engine-conflict": ("Write max_batch_size: 0", swap("size: 8", "size: 0")),
    "engine-misused": ("kind: KIND_CPU", swap("KIND_GPU", "KIND_CPU")),
    "continuous-batching-off": ("Raise it", swap(": 1", ": 16", ARGUMENTS)),
    "no-streaming": ("Write decoupled: true", swap("decoupled: false", "decoupled: true")),
    "path-not-here": ("Give an absolute path", put(vllm(checkpoint=write_config_only))),
    "wrong-folder": ("the folder that holds config.json", put(vllm(checkpoint=write_config_only))),
    "gpu-oversubscribed": ("Lower each `gpu_memory_utilization`", put(vllm(gpu_memory_utilization=0.4))),
    "does-not-fit": ("over more GPUs", swap("{", '{"tensor_parallel_size": 2,', ARGUMENTS)),
}
