"""A small transformer encoder in ONNX, with real attention and a mask, and a pipeline around it. No PyTorch needed."""

import json
import random

import numpy as np
import onnx
from onnx import numpy_helper

from perf.generator.words import WORDS
from repotool.authoring.drafting import draft_model
from repotool.authoring.hub.layout import draft_pipeline
from repotool.authoring.hub.pretrained import Pretrained, StepFiles, labelling
from repotool.authoring.hub.tasks import Task
from repotool.authoring.layout import contents_of, install
from repotool.graphs.files import load_graph, save_graph
from repotool.graphs.ragged import find_padding, with_ragged_inputs

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *dict.fromkeys(WORDS)]
LABELS = ["red", "green", "blue"]
_LAYER = """
    q{n} = MatMul(x{n}, wq{n})  k{n} = MatMul(x{n}, wk{n})  v{n} = MatMul(x{n}, wv{n})
    kt{n} = Transpose<perm = [0, 2, 1]>(k{n})  s{n} = MatMul(q{n}, kt{n})  d{n} = Div(s{n}, root)
    m{n} = Add(d{n}, bias)  p{n} = Softmax<axis = -1>(m{n})  c{n} = MatMul(p{n}, v{n})  a{n} = Add(c{n}, x{n})
    l{n} = LayerNormalization(a{n}, gain, shift)  f{n} = MatMul(l{n}, wi{n})  r{n} = Relu(f{n})
    o{n} = MatMul(r{n}, wo{n})  b{n} = Add(o{n}, l{n})  x{next} = LayerNormalization(b{n}, gain, shift)
"""
_HEADS = {
    "hidden": ("[batch, length, {width}]", "hidden = Identity(x2)"),
    "embedding": (
        "[batch, {width}]",
        "column = Unsqueeze(real, last)  wide = Shape(x2)  whole = Expand(column, wide)  kept = Mul(x2, whole) "
        "embedding = ReduceSum<keepdims = 0>(kept, middle)",
    ),
    "logits": ("[batch, 3]", "first = Gather<axis = 1>(x2, zero)  logits = MatMul(first, head)"),
}


def write_encoder(path, outputs=("embedding",), width=32, masks=True):
    """Without `masks`, attention reads the padding too."""
    declared = ", ".join(f"float{_HEADS[name][0].format(width=width)} {name}" for name in outputs)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 17]>
        encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask) => ({declared})
        <float one = {{1}}, float low = {{{-1e4 if masks else 0}}}, float root = {{{width**0.5}}}, int64 zero = {{0}},
         int64[1] middle = {{1}}, int64[1] last = {{2}}> {{
            x0 = Gather(table, input_ids)  real = Cast<to = 1>(attention_mask)  hidden_by = Sub(one, real)
            lowered = Mul(hidden_by, low)  bias = Unsqueeze(lowered, middle)
            {_LAYER.format(n=0, next=1)} {_LAYER.format(n=1, next=2)} {" ".join(_HEADS[name][1] for name in outputs)}
        }}"""
    )
    generator = np.random.default_rng(0)
    shapes = {f"w{kind}{n}": (width, width) for kind in "qkv" for n in "01"} | {"head": (width, 3)}
    shapes |= {f"wi{n}": (width, 4 * width) for n in "01"} | {f"wo{n}": (4 * width, width) for n in "01"}
    weights = {name: generator.normal(size=shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    weights |= {"table": generator.normal(size=(len(VOCABULARY), width)), "head": 4 * weights["head"]}
    weights |= {"gain": generator.uniform(0.5, 1.5, width), "shift": generator.normal(size=width) / 10}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(each), name) for name, each in weights.items())
    onnx.save(model, path)
    return path


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(VOCABULARY[4:], k=chance.randint(3, 40))) for _ in range(count)]


def tokens(text):
    ids = np.array([[VOCABULARY.index(word) for word in text.split()]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def write_pipeline(repository, scratch, output="embedding", width=32):
    """Named `text`. Returns the file of its encoder, without the padding."""
    plain = write_encoder(scratch / "plain.onnx", [output], width)
    graph = load_graph(plain, scratch)
    save_graph(with_ragged_inputs(graph, find_padding(graph)), scratch / "model.onnx")
    vocabulary = {word: number for number, word in enumerate(VOCABULARY)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    tokenizer = json.dumps({"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model})
    before = StepFiles("text", {"max_length": "64", "pad_id": "0"}, {"tokenizer.json": tokenizer})
    task, after = (Task.TEXT_CLASSIFICATION, labelling(LABELS)) if output == "logits" else (Task.EMBEDDING, None)
    original = Pretrained("", None, None, [], before, after, [], None)
    for draft in draft_pipeline("text", task, original, draft_model(scratch / "model.onnx", "text_model"), ""):
        install(contents_of(draft, repository))
    return plain
