"""One broken Python model or ensemble for each way a rule can fire. The real Triton can judge all of these."""

from pathlib import Path

from tests.support.repositories import PYTHON, SCRIPT, Case, X, Y, ensemble, python_model, step

BARE = 'backend: "python"\nmax_batch_size: 8\n'
START = "kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 1 ]"
STATE = 'input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: [ -1 ]'
SAMPLE = 'key: "x" value { data_type: TYPE_FP32 dims: [ 4 ] zero_data: true }'
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
SQUARE = BARE + X + Y.replace("[ 3", "[ 4")
SQUARE_ENDS = X.replace('"x"', '"in"') + Y.replace('"y"', '"out"').replace("[ 3", "[ 4")
LABELLED = 'output { name: "c" data_type: TYPE_FP32 dims: 2 label_filename: "l" }\n'
TWO_INPUTS = SQUARE + X.replace('"x"', '"z"')


def adding(code, line, says="", base=PYTHON, **files):
    return Case(code, python_model(f"{base}{line} # <\n") | files, says)


def tensor(code, fields, says=""):
    return adding(code, f'input {{ name: "t" {fields} }}', says)


def control(fields, says=""):
    return adding(
        "invalid-control", f'sequence_batching {{ control_input {{ name: "C" control {{ {fields} }} }} }}', says
    )


def initial(fields, says=""):
    return adding("invalid-state", f"sequence_batching {{ state {{ {STATE} initial_state {{ {fields} }} }} }}", says)


def warming(code, old, new, says=""):
    return adding(code, f"model_warmup {{ batch_size: 1 inputs {{ {SAMPLE} }} }}".replace(old, new), says)


def completing(*lines, config=BARE):
    body = "".join(f"        {line}\n" for line in lines)
    return python_model(config, script=f"{SCRIPT}    @staticmethod\n    def auto_complete_config(config):\n{body}")


def wired(code, *steps, says="", member=PYTHON, **fields):
    return Case(code, python_model(member) | ensemble(*steps, **fields), says)


CONFIG_CASES = [
    adding("syntax-error", "dynamic_batching {", "never closed"),
    adding("syntax-error", "dynamic_batching { preferred_batch_size: [ 2, 4, ] }", "may not end with a comma"),
    adding("syntax-error", 'name "m"', "colon"),
    Case("syntax-error", python_model('{"backend": "python"}'), "not JSON"),
    Case("wrong-encoding", python_model(PYTHON.encode("utf-8-sig"))),
    Case("wrong-encoding", python_model(PYTHON.encode("utf-16"))),
    Case("wrong-encoding", python_model(PYTHON.encode("utf-16-le"))),
    adding("invalid-character", "name: \u201cm\u201d", "curly"),
    adding("invalid-character", 'name:\u00a0"m"', "no-break space"),
    adding("invalid-character", "// a comment"),
    tensor("unknown-field", "datatype: TYPE_FP32 dims: 1", "Did you mean 'data_type'?"),
    tensor("unknown-field", "data_type: TYPE_FP32 shape: [ 1 ]"),
    adding("unknown-field", "preferred_batch_size: 4", "inside dynamic_batching { ... }"),
    tensor("invalid-value", "data_type: TYPE_FLOAT32 dims: 1", "Did you mean 'TYPE_FP32'?"),
    tensor("invalid-value", "data_type: TYPE_FP32 dims: [ None ]", "-1"),
    adding("invalid-value", 'parameters { key: "a" value: "b" }', "string_value"),
    adding("duplicate-field", "max_batch_size: 4"),
    adding("duplicate-field", "dynamic_batching { } sequence_batching { }", "exclude"),
    adding("unfilled-placeholder", "dynamic_batching { max_queue_delay_microseconds: ${delay} }", "${delay}"),
    adding("quoted-placeholder", 'parameters { key: "a" value { string_value: "${dir}" } }', "${dir}"),
    adding("duplicate-key", 'metric_tags { key: "a" value: "1" } metric_tags { key: "a" value: "2" }'),
    adding("limit-exceeded", "input " + "{ a " * 40),
    Case("unknown-code", python_model(PYTHON + "# repotool: ignore[no-dynamic-batch]"), "'no-dynamic-batching'"),
    *[Case("stray-folder", python_model() | {f"{name}/notes": ""}, "takes") for name in (".git", "reports")],
    Case("stray-folder", python_model() | python_model(name="group/inner"), "up one level"),
    Case("unreadable-path", python_model() | {"m/loop": Path("loop")}, "circle"),
    adding("name-mismatch", 'name: "other"', 'name: "m"'),
    *[
        Case("misnamed-config", {f"m/{name}": PYTHON, "m/1/model.py": SCRIPT}, f"Rename {name}")
        for name in ("config.pdtxt", "Config.pbtxt", "1/config.pbtxt")
    ],
    Case("unreadable-path", python_model() | python_model(name="caf\udce9"), "not UTF-8"),
    Case(
        "no-version", {"m/config.pbtxt": PYTHON, "m/model.py": SCRIPT}, "m/\n    config.pbtxt\n    1/\n      model.py"
    ),
    *[Case("no-version", {"m/config.pbtxt": PYTHON, f"m/{name}/model.py": SCRIPT}, "1/\n") for name in ("v1", "01")],
    adding("no-version", "version_policy { specific { versions: 2 } }", "selects none"),
    adding("no-version", "version_policy { latest { } }"),
    Case("no-version", python_model() | ensemble(step()) | {"e/1/.gitkeep": lambda path: path.parent.rmdir()}, "git"),
    adding("missing-version", "version_policy { specific { versions: [ 1, 2 ] } }"),
    Case("ignored-version", python_model() | {"m/v2/model.py": SCRIPT}),
    Case("missing-model-file", {"m/config.pbtxt": PYTHON, "m/1/main.py": SCRIPT}, "Rename main.py to model.py"),
    Case("missing-model-file", {"m/config.pbtxt": PYTHON, "m/1/code/model.py": SCRIPT}, "too deep"),
    Case("missing-model-file", python_model() | {"m/2_old/model.py": SCRIPT}, "takes '2_old' for version 2"),
    adding("missing-gpu-file", 'cc_model_filenames { key: "8.9" value: "ada.py" }'),
    adding("missing-labels", 'output { name: "c" data_type: TYPE_FP32 dims: 2 label_filename: "l.txt" }'),
    adding(
        "label-count", 'output { name: "c" data_type: TYPE_FP32 dims: 2 label_filename: "l" }', **{"m/l": "a\nb\nc\n"}
    ),
    Case("label-encoding", python_model(PYTHON + LABELLED) | {"m/l": "a\nb\n".encode("utf-16")}, "UTF-16"),
    *[
        Case("label-encoding", python_model(PYTHON + LABELLED) | {"m/l": content}, says)
        for content, says in [
            (b"a\r\nb\r\n", "CRLF"),
            (b"a\rb\r", "CR line ends"),
            ("a\nb\n".encode("utf-8-sig"), "byte-order mark, which"),
            ("a\nb\n".encode("utf-16-be"), "UTF-16"),
            ("a\ncaf\xe9\n".encode("latin-1"), "line 2"),
        ]
    ],
    Case("hidden-settings", python_model(f"{PYTHON}# Batches\rdynamic_batching {{ }}\r")),
    Case("hidden-settings", python_model(f"# Ours\n{PYTHON}".replace("\n", "\r")), "lone CR"),
    Case("invalid-character", python_model(f"{PYTHON}dynamic_batching {{ # Ours\r}}\r"), "lone CR"),
    Case("broken-alternative", python_model() | {"m/configs/big.pbtxt": f'{PYTHON}name: "x" # <'}, "name big"),
    Case("config-fallback", python_model() | {"m/configs/big.pbtxt": PYTHON}, "'big'", {"config_name": "bigg"}),
    Case("no-backend", python_model(X + Y) | {"m/.ipynb_checkpoints/a": ""}, "only in the first subfolder"),
    adding("unknown-backend", 'backend: "pyhton"', 'backend: "python"', base=X + Y),
    adding("unknown-backend", 'runtime: "model.py"'),
    adding("unknown-agent", 'model_repository_agents { agents { name: "decrypt" } }'),
    adding("unknown-agent", "model_repository_agents { }"),
    Case(
        "not-in-release", python_model(PYTHON + "model_metrics { } # <"), "came in 24.11", {"triton_release": "24.10"}
    ),
    adding("platform-mismatch", 'platform: "python"', 'backend: "python"', base=X + Y),
    adding("invalid-parameter", 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "true" } }'),
    adding("ignored-parameter", 'parameters { key: "EXECUTION_ENV_PATHS" value { string_value: "a" } }'),
    adding(
        "missing-environment",
        'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/e.tar.gz" } }',
    ),
    Case("invalid-script", python_model(script=f"{SCRIPT}def broken(: # <\n")),
    Case("invalid-script", python_model(script=SCRIPT.replace("TritonPythonModel", "Model")), "no class"),
    Case("no-execute", python_model(script=SCRIPT.replace("execute", "excute")), "Rename 'excute'"),
    Case("auto-complete-conflict", completing("config.set_max_batch_size(4) # <", "return config"), "below"),
    Case("auto-complete-conflict", completing("config.set_max_batch_size(8)"), "returns nothing"),
    Case("auto-complete-conflict", completing("config.set_model_transaction_policy(dict(stream=True)) # <"), "policy"),
    Case("auto-complete-conflict", completing('config.add_input({"name": "x", "dims": [4]}) # <'), "data_type"),
    Case(
        "auto-complete-conflict",
        completing('config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [5]}) # <', config=PYTHON),
        "[5]",
    ),
    Case("auto-complete-unchecked", completing("config.set_max_batch_size(int('8'))", "return config")),
    tensor("incomplete-tensor", "dims: 1", "data_type"),
    tensor("incomplete-tensor", "data_type: TYPE_FP32 dims: [ ]", "reshape"),
    tensor("invalid-dims", "data_type: TYPE_FP32 dims: [ 2, 0 ]"),
    tensor("invalid-dims", "data_type: TYPE_FP32 dims: [ 2, 2 ] format: FORMAT_NCHW"),
    tensor("invalid-reshape", "data_type: TYPE_FP32 dims: [ 2, -1 ] reshape { shape: [ -1, 2 ] }"),
    adding(
        "invalid-reshape", 'input { name: "t" data_type: TYPE_FP32 dims: 1 reshape { } }', base='backend: "python"\n'
    ),
    tensor("tensorrt-only", "data_type: TYPE_INT32 dims: 1 is_shape_tensor: true"),
    adding("tensorrt-only", 'instance_group { profile: "0" }'),
    adding("duplicate-tensor", X.strip()),
    Case("no-tensors", python_model(BARE)),
    adding(
        "invalid-batch-io", 'batch_input { target_name: "n" data_type: TYPE_INT64 source_input: "x" }', "TYPE_INT32"
    ),
    adding("invalid-batch-io", 'batch_output { target_name: [ "y", "y" ] source_input: "x" }', "twice"),
    adding("invalid-batch-size", "dynamic_batching { preferred_batch_size: [ 16, 32 ] }", "max_batch_size: 32"),
    adding("invalid-batch-size", "max_batch_size: -1", base=f'backend: "python"\n{X}'),
    adding("invalid-priority", "dynamic_batching { priority_levels: 2 }"),
    adding(
        "ordering-conflict", "dynamic_batching { preserve_ordering: true priority_levels: 2 default_priority_level: 1 }"
    ),
    adding("cache-conflict", DECOUPLED + "response_cache { enable: true }"),
    adding("invalid-metrics", 'model_metrics { metric_control { metric_identifier { family: "f" } } }', "buckets"),
    adding("idle-setting", "dynamic_batching { }", base=f'backend: "python"\n{X}'),
    adding(
        "delay-past-timeout",
        "dynamic_batching { max_queue_delay_microseconds: 9 default_queue_policy { default_timeout_microseconds: 5 } }",
    ),
    Case("no-dynamic-batching", python_model()),
    adding("variable-shape-batching", "dynamic_batching { }", "'x'", base=PYTHON.replace("4", "-1")),
    adding("long-queue-delay", "dynamic_batching { max_queue_delay_microseconds: 5000000 }", "5 s"),
    warming("invalid-warmup", "[ 4 ]", "[ 1, 4 ]", "without the batch axis"),
    warming("invalid-warmup", "TYPE_FP32", "TYPE_INT32"),
    warming("invalid-warmup", '"x"', '"xx"', "Did you mean 'x'?"),
    warming("invalid-warmup", "zero_data: true", 'input_data_file: "none"', "warmup/none"),
    warming("invalid-warmup", "batch_size: 1", "batch_size: 9"),
    warming("idle-warmup", "batch_size: 1", ""),
    adding("invalid-instance-group", "instance_group { kind: KIND_CPU gpus: 0 }"),
    adding("invalid-instance-group", "instance_group { kind: KIND_GPU gpus: [ 15, 100 ] }", "no GPU 100"),
    adding(
        "resource-conflict",
        'instance_group { rate_limiter { resources [ { name: "r" global: true }, { name: "r" } ] } }',
    ),
    adding("no-active-instance", "instance_group { passive: true }"),
    control(START.replace("0, 1", "0"), "two values"),
    control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"),
    control(f"{START} fp32_false_true: [ 0, 1 ]"),
    initial('name: "z" data_type: TYPE_FP32 dims: -1 zero_data: true', "1 in place"),
    initial('name: "z" data_type: TYPE_FP32 dims: 1', "no data"),
    adding("incomplete-state", 'sequence_batching { state { input_name: "a" } }'),
    adding("slot-utilization", "sequence_batching { direct { minimum_slot_utilization: 50 } }"),
    wired("invalid-ensemble", step(), head='platform: "ensemble"\nbackend: "python" # <\n'),
    wired("invalid-ensemble", step(), head='platform: "ensemble"\ninstance_group { } # <\n'),
    wired("invalid-ensemble", step(writes="", mark="# <"), says="output_map"),
    wired("invalid-ensemble", step(), tensors="\n", says="no input and no output"),
    *[
        wired("duplicate-field", step(), head=f'platform: "ensemble"\n{batcher} {{ }} # <\n', says="to the members")
        for batcher in ("dynamic_batching", "sequence_batching")
    ],
    Case(
        "invalid-ensemble",
        {"e/config.pbtxt": f'platform: "ensemble"\ndynamic_batching {{ }}\n{X}{Y}', "e/1/.gitkeep": ""},
        "move dynamic_batching",
    ),
    wired("unconnected-tensor", step(reads="x=inn", mark="# <"), says="Did you mean 'in'?"),
    wired("two-producers", step(), step(mark="# <")),
    wired("overwritten-input", step(), step(writes="y=in", mark="# <"), member=SQUARE, tensors=SQUARE_ENDS),
    wired("ensemble-cycle", step(reads="x=in z=out", mark="# <"), member=TWO_INPUTS, tensors=SQUARE_ENDS),
    Case("ensemble-cycle", ensemble(step("f", "in=in", "out=out")) | ensemble(step("e", "in=in", "out=out"), name="f")),
    wired(
        "unrequestable-output",
        step(writes="y=mid"),
        step(reads="x=mid"),
        says="'mid' is an output and also feeds a step",
        member=SQUARE,
        tensors=SQUARE_ENDS + 'output { name: "mid" data_type: TYPE_FP32 dims: 4 } # <\n',
    ),
    wired("duplicate-tensor", step(), member=PYTHON + X),
    wired("unknown-member", step("mm", mark="# <"), says="Did you mean 'm'?"),
    wired("member-version", step(version="", mark="# <"), says="version 0"),
    wired("member-batch-size", step(), head='platform: "ensemble"\nmax_batch_size: 9 # <\n'),
    Case(
        "member-batch-size",
        python_model(SQUARE.replace("8", "2"))
        | python_model(SQUARE.replace("8", "4"), "n")
        | ensemble(step(writes="y=mid"), step("n", "x=mid"), tensors=SQUARE_ENDS),
        "max_batch_size: 2 here, or max_batch_size: 8 for 'm' and 'n'",
    ),
    wired("swapped-map", step(reads="in=x", mark="# <"), says='key: "x" value: "in"'),
    wired("swapped-map", step(writes="out=y", mark="# <")),
    wired("member-tensor", step(reads="xx=in", mark="# <"), says="Did you mean 'x'?"),
    wired("member-tensor", step(mark="# <"), says="Nothing feeds 'z'", member=TWO_INPUTS, tensors=SQUARE_ENDS),
    wired("step-mismatch", step(mark="# <"), says="TYPE_FP16", member=PYTHON.replace("FP32", "FP16", 1)),
    wired("step-mismatch", step(writes="y=mid"), step(reads="x=mid", mark="# <"), says="[-1, 3]"),
    Case(
        "decoupled-mix",
        python_model(SQUARE + DECOUPLED)
        | python_model(TWO_INPUTS, "n")
        | ensemble(step(writes="y=mid"), step("n", "x=mid z=in", mark="# <"), tensors=SQUARE_ENDS),
    ),
    wired(
        "cache-conflict",
        step(),
        member=PYTHON + DECOUPLED,
        head='platform: "ensemble"\nmax_batch_size: 8\nresponse_cache { enable: true } # <\n',
    ),
    wired(
        "optional-feeds-required",
        step(mark="# <"),
        member=SQUARE,
        tensors=SQUARE_ENDS.replace("}", "optional: true }", 1),
    ),
]

# Oddities that Triton loads, where an error would be a false alarm.
SOUND = {
    "protobuf's other spellings": python_model(
        "backend: 'py' \"thon\"; max_batch_size: 0x8, input < name: 'x' data_type: 11 dims: 04 >\r\n"
    ),
    "a default given before the value": python_model(f"max_batch_size: 0\n{PYTHON}"),
    "CR line ends and no comment": python_model(PYTHON.replace("\n", "\r")),
    "Latin-1 in a comment": python_model(b"# caf\xe9\n" + PYTHON.encode()),
    "any platform beside python": python_model(f'platform: "anything"\n{PYTHON}'),
    "the backend from the file": python_model(X + Y),
    "version 0": {"m/config.pbtxt": PYTHON, "m/0/model.py": SCRIPT} | ensemble(step(version="")),
    "a broken version that is not served": python_model() | {"m/0/other": ""},
    "a member that doesn't batch": python_model(f'backend: "python"\n{X}{Y}'.replace("[ ", "[ -1, "))
    | ensemble(step()),
    "an optional input left unmapped": python_model(PYTHON + X.replace('"x"', '"z" optional: true')) | ensemble(step()),
    "tensors from auto_complete_config": ensemble(step())
    | completing(
        "sizes = [4]",
        'config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": sizes})',
        'config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [3]})',
        "return config",
    ),
    "tensors that only running would show": ensemble(step())
    | completing(
        'for name, add in ("x", config.add_input), ("y", config.add_output):',
        '    add(dict(name=name, data_type="TYPE_FP32", dims=[-1]))',
        "return config",
    ),
}
