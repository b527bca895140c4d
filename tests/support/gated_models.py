"""A small text classifier and other models to gate, and the faults that a gate must catch in them."""

import json
import shutil

import numpy as np
import onnx

from sample_repos.dense import dense_network
from tests.support.backends import write_python_model
from tests.support.cli import run_repotool

LABELS = ("sport", "politics", "science", "travel")
_ON_CPU = "instance_group { kind: KIND_CPU count: 1 }"
_SCORER_CONFIG = f"""max_batch_size: 8 dynamic_batching {{ }} {_ON_CPU}
parameters {{ key: "intra_op_thread_count" value {{ string_value: "1" }} }}
input {{ name: "x" data_type: TYPE_FP32 dims: 32 }}
output {{ name: "scores" data_type: TYPE_FP32 dims: 4 label_filename: "labels.txt" }}
output {{ name: "spread" data_type: TYPE_FP32 dims: 4 }}
"""
_WRAPPER = """
def initialize(self, args):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = os.path.join(os.path.dirname(__file__), "model.onnx")
    self.network = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

def execute(self, requests):
    name = self.network.get_inputs()[0].name
    parts = [pb.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
    outputs = self.network.run(["scores", "spread"], {name: np.concatenate(parts)})
    ends = np.cumsum([len(part) for part in parts])[:-1]
    pairs = zip(*(np.split(output, ends) for output in outputs))
    return [pb.InferenceResponse([pb.Tensor("scores", a), pb.Tensor("spread", b)]) for a, b in pairs]
"""
_TOKENIZER = """
def initialize(self, args):
    with open(os.path.join(os.path.dirname(__file__), "tokenizer.json")) as file:
        self.lower = json.load(file)["lowercase"]

def execute(self, requests):
    return [pb.InferenceResponse([pb.Tensor("bag", self.bags(request))]) for request in requests]

def bags(self, request):
    texts = pb.get_input_tensor_by_name(request, "text").as_numpy().ravel()
    words = [(text.lower() if self.lower else text).split() for text in texts]
    return np.array([np.bincount([zlib.crc32(w) % 32 for w in each], minlength=32) for each in words], np.float32)
"""
_TOPIC_CONFIG = """platform: "ensemble" max_batch_size: 8
input { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "scores" data_type: TYPE_FP32 dims: 4 }
output { name: "spread" data_type: TYPE_FP32 dims: 4 }
ensemble_scheduling {
  step { model_name: "tokenizer" model_version: -1
    input_map { key: "text" value: "text" } output_map { key: "bag" value: "bag" } }
  step { model_name: "scorer" model_version: -1 input_map { key: "x" value: "bag" }
    output_map { key: "scores" value: "scores" } output_map { key: "spread" value: "spread" } }
}
"""


def write_scorer(repository, hidden=(64, 64), *, wrapped=False, name="scorer"):
    """A dense network with two outputs of one shape. `wrapped` runs it from Python, as any Triton can."""
    folder = repository / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    network = dense_network((32, *hidden, 4))
    network.graph.node.extend(
        [onnx.helper.make_node("Identity", ["y"], ["scores"]), onnx.helper.make_node("Tanh", ["y"], ["spread"])]
    )
    network.graph.ClearField("output")
    for output in ("scores", "spread"):
        network.graph.output.append(onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", 4]))
    onnx.save(network, folder / "1/model.onnx")
    if wrapped:
        write_python_model(folder, _WRAPPER, head="import onnxruntime")
    (folder / "config.pbtxt").write_text(f'backend: "{"python" if wrapped else "onnxruntime"}" {_SCORER_CONFIG}')
    (folder / "labels.txt").write_text("".join(f"{label}\n" for label in LABELS))
    return folder


def write_topic(repository, hidden=(64, 64), *, wrapped=False):
    """The ensemble `topic`: text, through `tokenizer`, to `scorer`."""
    write_scorer(repository, hidden, wrapped=wrapped)
    config = """max_batch_size: 8 dynamic_batching { } input { name: "text" data_type: TYPE_STRING dims: 1 }
        output { name: "bag" data_type: TYPE_FP32 dims: 32 }"""
    write_python(repository, "tokenizer", config, _TOKENIZER, head="import zlib")
    (repository / "tokenizer/1/tokenizer.json").write_text('{"lowercase": true}')
    (repository / "topic/1").mkdir(parents=True)
    (repository / "topic/1/.gitkeep").touch()
    (repository / "topic/config.pbtxt").write_text(_TOPIC_CONFIG)


def write_python(repository, name, config, methods, head=""):
    write_python_model(repository / name, methods, head)
    (repository / name / "config.pbtxt").write_text(f'backend: "python" {_ON_CPU} {config}')


def write_formula(repository, formula, name="m", *, config="", version=1, x="FP32 dims: 2", y="FP32 dims: 2"):
    """`formula` gives y, or a dict of outputs. It sees x, the batch's xs, and the count n of requests so far."""
    tensors = f'input {{ name: "x" data_type: TYPE_{x} }} output {{ name: "y" data_type: TYPE_{y} }}'
    methods = f"""
    n = 0

    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [self.answer(x, xs) for x in xs]

    def answer(self, x, xs):
        n = self.n = self.n + 1
        y = {formula}
        return pb.InferenceResponse([pb.Tensor(*item) for item in (y if type(y) is dict else dict(y=y)).items()])
    """
    write_python(repository, name, f"max_batch_size: 8 {tensors} {config}", methods)
    if version != 1:
        (repository / name / "1").rename(repository / name / str(version))


def write_accumulator(repository, key="request.correlation_id()"):
    """Sums each sequence. With a constant `key`, sequences share their sum."""
    config = """max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000
        oldest { max_candidate_sequences: 4 } }
        input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "sum" data_type: TYPE_FP32 dims: 1 }"""
    methods = f"""
    sums = {{}}

    def execute(self, requests):
        responses = []
        for request in requests:
            before = 0 if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self.sums[{key}]
            total = self.sums[{key}] = before + pb.get_input_tensor_by_name(request, "x").as_numpy()
            responses.append(pb.InferenceResponse([pb.Tensor("sum", total)]))
        return responses
    """
    write_python(repository, "accumulator", config, methods)


def write_speller(repository, pieces="text.split()"):
    """Streams the words of a text, each with its position, up to an optional `limit`."""
    config = """model_transaction_policy { decoupled: true }
        input { name: "text" data_type: TYPE_STRING dims: 1 }
        input { name: "limit" data_type: TYPE_INT32 dims: 1 optional: true }
        output { name: "word" data_type: TYPE_STRING dims: 1 }
        output { name: "position" data_type: TYPE_INT32 dims: 1 }"""
    methods = f"""
    def execute(self, requests):
        for request in requests:
            text = pb.get_input_tensor_by_name(request, "text").as_numpy()[0]
            limit, sender = pb.get_input_tensor_by_name(request, "limit"), request.get_response_sender()
            for position, word in enumerate(({pieces})[: limit and limit.as_numpy()[0]]):
                outputs = {{"word": np.array([word], object), "position": np.array([position], np.int32)}}
                sender.send(pb.InferenceResponse([pb.Tensor(*item) for item in outputs.items()]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    write_python(repository, "speller", config, methods)


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text, text
    path.write_text(text.replace(old, new))


def edit_network(repository, change):
    path = repository / "scorer/1/model.onnx"
    network = onnx.load(path)
    change(network.graph)
    onnx.save(network, path)


def _edit_weight(repository, index, change):
    def edit(graph):
        weight = graph.initializer[index]
        values = onnx.numpy_helper.to_array(weight).copy()
        change(values)
        weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))

    edit_network(repository, edit)


def change_a_column(repository):
    """One hidden unit's weights grow by a tenth."""
    _edit_weight(repository, 0, lambda weight: np.multiply(weight[:, 5], 1.1, out=weight[:, 5]))


def put_in_nan(repository):
    _edit_weight(repository, -1, lambda weight: weight.put(2, np.nan))


def swap_outputs(repository):
    def swap(graph):
        graph.node[-2].output[0], graph.node[-1].output[0] = "spread", "scores"

    edit_network(repository, swap)


def use_other_labels(repository):
    (repository / "scorer/labels.txt").write_text("sport\npolitics\ntravel\nscience\n")


def use_another_tokenizer(repository):
    (repository / "tokenizer/1/tokenizer.json").write_text('{"lowercase": false}')


def leak_across_rows(repository):
    """Each row takes on a little of its batch's mean, which alone is itself."""

    def leak(graph):
        make = onnx.helper.make_node
        graph.node[0].input[0] = "mixed"
        mixing = [
            make("Constant", [], ["share"], value_float=0.01),
            make("ReduceMean", ["x"], ["mean"], axes=[0]),
            make("Sub", ["mean", "x"], ["gap"]),
            make("Mul", ["gap", "share"], ["taken"]),
            make("Add", ["x", "taken"], ["mixed"]),
        ]
        for node in reversed(mixing):
            graph.node.insert(0, node)

    edit_network(repository, leak)


def rename_an_input(repository):
    """Everywhere, so that the repository stays valid."""

    def rename(graph):
        graph.input[0].name = graph.node[0].input[0] = "features"

    edit_network(repository, rename)
    replace_in(repository / "scorer/config.pbtxt", '"x"', '"features"')
    if (repository / "topic").exists():
        replace_in(repository / "topic/config.pbtxt", '"x"', '"features"')


# Each fault, with the model and the check that must catch it.
FAULTS = {
    change_a_column: ("scorer", "goldens alone"),
    swap_outputs: ("scorer", "goldens alone"),
    use_other_labels: ("scorer", "contract"),
    use_another_tokenizer: ("topic", "goldens alone"),
    leak_across_rows: ("scorer", "goldens in batches"),
    put_in_nan: ("scorer", "goldens alone"),
    rename_an_input: ("scorer", "contract"),
}


def copy_of(repository, folder):
    return shutil.copytree(repository, folder / "models")


def run_for_json(*arguments, **options):
    """The exit status, and the checks by model and name."""
    process = run_repotool(*arguments, "--format", "json", **options)
    assert process.stdout, process.stderr
    return process.returncode, {(each["model"], each["name"]): each for each in json.loads(process.stdout)["checks"]}


def having(status, checks):
    return {key for key, check in checks.items() if check["status"] == status}
