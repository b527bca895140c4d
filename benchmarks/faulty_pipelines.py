"""A text classifier fitted to sentences of Python's own manual, and random faults to put in it.

It is an ensemble of a WordPiece tokenizer and an ONNX network with labels and two served versions.
"""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support.gated_models import write_python

MAX_BATCH, _VOCABULARY, _WIDTH, _HIDDEN, _CLASSES, _TRUNCATION = 8, 400, 32, 96, 6, 96
_GRAPH = """<ir_version: 9, opset_import: ["" : 17]> classifier (int64[n, m] ids) => ({type}[n, {classes}] logits) {{
    one = Constant<value_ints = [1]>() two = Constant<value_ints = [2]>() signs = Sign(ids) real = Cast<to = 1>(signs)
    mask = Unsqueeze(real, two) vectors = Gather(table, ids) kept = Mul(vectors, mask)
    total = ReduceSum<keepdims = 0>(kept, one) count = ReduceSum(real, one) x = Div(total, count)
    a = MatMul(x, w) b = Add(a, bias) hidden = Relu(b) y = MatMul(hidden, readout)
    {ending} logits = Cast<to = {code}>(z) }}"""
_TOKENIZER = """
def initialize(self, args):
    self.tokenizer = Tokenizer.from_file(os.path.join(os.path.dirname(__file__), "tokenizer.json"))

def execute(self, requests):
    return [pb.InferenceResponse([pb.Tensor("ids", self.encode(request))]) for request in requests]

def encode(self, request):
    texts = [text.decode() for text in request.inputs()[0].as_numpy().ravel()]
    return np.array([each.ids for each in self.tokenizer.encode_batch(texts)], np.{ids_type})
"""
_TYPES = {"FP32": ("float", 1), "FP16": ("float16", 10), "FP64": ("double", 11)}


@dataclass
class Network:
    weights: dict
    ending: str = "z = Identity(y)"
    datatype: str = "FP32"

    def serialized(self):
        name, code = _TYPES[self.datatype]
        model = onnx.parser.parse_model(_GRAPH.format(type=name, code=code, classes=_CLASSES, ending=self.ending))
        model.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in self.weights.items())
        return model.SerializeToString()


@dataclass
class Pipeline:
    tokenizer: Tokenizer
    versions: dict
    labels: list
    ids_type: str = "int64"
    config_type: str = "FP32"

    @property
    def newest(self):
        return self.versions[max(self.versions)]

    def write(self, repository: Path, name: str):
        head, ids = f"max_batch_size: {MAX_BATCH}", '{ name: "ids" data_type: TYPE_INT64 dims: -1 }'
        text = 'input { name: "text" data_type: TYPE_STRING dims: 1 }'
        logits = f'name: "logits" data_type: TYPE_{self.config_type} dims: {_CLASSES}'
        code = _TOKENIZER.format(ids_type=self.ids_type)
        write_python(repository, f"{name}_tokenizer", f"{head} {text} output {ids}", code, "from tokenizers import *")
        self.tokenizer.save(str(repository / f"{name}_tokenizer/1/tokenizer.json"))
        for number, network in self.versions.items():
            (folder := repository / f"{name}_network/{number}").mkdir(parents=True)
            (folder / "model.onnx").write_bytes(network.serialized())
        (folder.parent / "labels.txt").write_text("".join(f"{label}\n" for label in self.labels))
        (folder.parent / "config.pbtxt").write_text(
            f"""backend: "onnxruntime" {head} dynamic_batching {{ }} version_policy {{ all {{ }} }}
            instance_group {{ kind: KIND_CPU count: 1 }} input {ids} output {{ {logits} label_filename: "labels.txt" }}
            parameters {{ key: "intra_op_thread_count" value {{ string_value: "1" }} }}"""
        )
        (repository / name / "1").mkdir(parents=True)
        steps = (("tokenizer", "text", "ids"), ("network", "ids", "logits"))
        wiring = " ".join(
            f"""step {{ model_name: "{name}_{model}" model_version: -1
            input_map {{ key: "{source}" value: "{source}" }} output_map {{ key: "{result}" value: "{result}" }} }}"""
            for model, source, result in steps
        )
        config = f'platform: "ensemble" {head} {text} output {{ {logits} }} ensemble_scheduling {{ {wiring} }}'
        (repository / name / "config.pbtxt").write_text(config)

    def answers(self, texts):
        """By version and rows in a request, from the libraries alone: no server, and none of the gate's code."""
        options, found = onnxruntime.SessionOptions(), {}
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        for rows in range(1, MAX_BATCH + 1):
            groups = (texts[start : start + rows] for start in range(0, len(texts) if rows == 1 else 4 * rows, rows))
            batches = [np.array([each.ids for each in self.tokenizer.encode_batch(group)]) for group in groups]
            for version, network in {**self.versions, "newest": self.newest}.items():
                session = onnxruntime.InferenceSession(network.serialized(), options, ["CPUExecutionProvider"])
                found[version, rows] = np.concatenate([session.run(None, {"ids": ids})[0] for ids in batches])
        return found


def fit_pipeline():
    """The pipeline, and the sentences that it was fitted to."""
    labels = sorted(topics, key=lambda name: -len(topics[name]))[:_CLASSES]
    split = [re.split(r"(?<=[a-z]\.) ", " ".join(topics[label].split()))[:80] for label in labels]
    texts, targets = [text for each in split for text in each], np.repeat(np.eye(_CLASSES), list(map(len, split)), 0)
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(vocab_size=_VOCABULARY, special_tokens=["[PAD]", "[UNK]"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.enable_truncation(_TRUNCATION)
    tokenizer.enable_padding()

    def fit(seed):
        random = np.random.default_rng(seed)
        table, w, bias = (random.normal(size=size) for size in ((_VOCABULARY, _WIDTH), (_WIDTH, _HIDDEN), _HIDDEN))
        hidden = np.maximum(np.array([table[tokenizer.encode(text).ids].mean(0) for text in texts]) @ w + bias / 4, 0)
        weights = {"table": table, "w": w, "bias": bias / 4, "readout": np.linalg.lstsq(hidden, targets)[0]}
        return Network({key: value.astype(np.float32) for key, value in weights.items()})

    return Pipeline(tokenizer, {1: fit(1), 2: fit(2)}, labels), texts


def _amount(random):
    """From below the tolerance to far above it."""
    return 10 ** random.uniform(-5, 0)


def _weights(pipeline, random, network=None):
    weights = (network or pipeline.newest).weights
    name, how = random.choice(list(weights)), random.choice(["one", "row", "column", "all", "nan", "swap"])
    values, amount = np.atleast_2d(weights[name]), _amount(random)
    row, column = (random.integers(size) for size in values.shape)
    if how == "nan":
        values[row, column] = np.nan
    elif how == "swap":
        values[:, [column, column - 1]] = values[:, [column - 1, column]]
    else:
        part = values[{"one": np.s_[row, column : column + 1], "row": row, "column": np.s_[:, column], "all": ...}[how]]
        part += amount * values.std() * random.normal(size=part.shape)
    return f"{name}: {how}, {amount:.1g}"


def _rows(pipeline, random):
    constants = "zero = Constant<value_ints = [0]>() back = Constant<value_ints = [-1]>()"
    others = {
        "mean": "other = ReduceMean<axes = [0]>(y)",
        "greatest": "other = ReduceMax<axes = [0]>(y)",
        "first": f"{constants} other = Gather(y, zero)",
        "reversed": f"{constants} far = Constant<value_ints = [-99]>() other = Slice(y, back, far, zero, back)",
    }
    how, share = random.choice(list(others)), min(1.0, 10 * _amount(random))
    mixing = f"gap = Sub(other, y) share = Constant<value_float = {share:.6f}>() leak = Mul(gap, share)"
    pipeline.newest.ending = f"{others[how]} {mixing} z = Add(y, leak)"
    return f"{share:.1g} of the {how}"


def _batch_sizes(pipeline, random):
    test, size = random.choice(["Equal", "GreaterOrEqual"]), random.integers(2, MAX_BATCH + 1)
    amount = 10 * _amount(random)
    pipeline.versions[random.choice([1, 2])].ending = f"""rows = Shape<end = 1>(y)
        size = Constant<value_ints = [{size}]>() hit = {test}(rows, size)
        error = Constant<value_float = {amount:.6f}>() off = Add(y, error) z = Where(hit, off, y)"""
    return f"{test} {size}: {amount:.1g}"


def _versions(pipeline, random):
    versions, how = pipeline.versions, random.choice(["old changed"] * 3 + ["deleted", "swapped", "added"])
    if how == "old changed":
        return f"{how}, {_weights(pipeline, random, versions[1])}"
    if how == "added":
        versions[3] = copy.deepcopy(versions[2])
        return f"{how}, {_weights(pipeline, random)}"
    if how == "deleted":
        del versions[random.choice([1, 2])]
    else:
        versions[1], versions[2] = versions[2], versions[1]
    return how


def _types(pipeline, random):
    how, datatype = random.choice(["rounded", "file", "file and config", "ids"]), random.choice(["FP16", "FP64"])
    if how == "rounded":
        weights = pipeline.newest.weights
        name = random.choice(list(weights))
        weights[name] = weights[name].astype(np.float16).astype(np.float32)
        return f"{name} rounded to FP16"
    if how == "ids":
        pipeline.ids_type = random.choice(["int32", "float32", "uint64"])
        return f"ids as {pipeline.ids_type}"
    for network in pipeline.versions.values():
        network.datatype = datatype
    pipeline.config_type = datatype if how == "file and config" else "FP32"
    return f"{datatype} in the {how}"


def _labels(pipeline, random):
    labels, how, at = pipeline.labels, random.choice(["swapped", "edited", "dropped", "added"]), random.integers(1, 6)
    changed = {
        "swapped": [labels[at], labels[at - 1]],
        "edited": [labels[at - 1], labels[at].title()],
        "dropped": [labels[at - 1]],
        "added": ["other", *labels[at - 1 : at + 1]],
    }
    labels[at - 1 : at + 1] = changed[how]
    return f"{how} at {at}"


def _tokenizers(pipeline, random):
    tokenizer, length = pipeline.tokenizer, int(random.integers(_TRUNCATION // 2, 2 * _TRUNCATION))
    changes = {
        f"truncation at {length}": lambda: tokenizer.enable_truncation(length),
        f"truncation at {_TRUNCATION - 1}": lambda: tokenizer.enable_truncation(_TRUNCATION - 1),
        "truncation on the left": lambda: tokenizer.enable_truncation(_TRUNCATION, direction="left"),
        "no truncation": tokenizer.no_truncation,
        "padding with [UNK]": lambda: tokenizer.enable_padding(pad_id=1),
        "case kept": lambda: setattr(tokenizer, "normalizer", normalizers.BertNormalizer(lowercase=False)),
        "split at spaces": lambda: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.WhitespaceSplit()),
        "punctuation in runs": lambda: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Whitespace()),
        f"words of {length // 8} letters": lambda: setattr(tokenizer.model, "max_input_chars_per_word", length // 8),
    }
    how = random.choice(list(changes))
    changes[how]()
    return how


KINDS = {
    "weights": _weights,
    "rows": _rows,
    "batch sizes": _batch_sizes,
    "versions": _versions,
    "types": _types,
    "labels": _labels,
    "tokenizers": _tokenizers,
    "none": lambda pipeline, random: "",
}
