"""Small models with the traits that make real ones hard to quantize, and samples for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

WIDTH = 64


@dataclass(frozen=True)
class Case:
    model: Path
    data: Path

    @property
    def arguments(self):
        return [self.model, "--calibration", self.data]

    def samples(self):
        return dict(np.load(self.data))


def write_case(folder, name, graph, weights, samples, opset=17):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {name} {graph}')
    for node in model.graph.node:
        node.name = node.output[0]
    for key, value in weights.items():
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, key))
    case = Case(folder / f"{name}.onnx", folder / f"{name}.npz")
    onnx.save(model, case.model)
    np.savez(case.data, **samples)
    return case


def run_onnx(path, inputs):
    """The first output, from ONNX Runtime on its defaults, as anyone would load the file."""
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def matrix(generator, rows, columns):
    return generator.normal(scale=rows**-0.5, size=(rows, columns))


def features(count=200, seed=1, width=WIDTH):
    return {"x": np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)}


def tokens(count=96, length=12, seed=1):
    generator = np.random.default_rng(seed)
    mask = (np.arange(length) < generator.integers(3, length + 1, (count, 1))).astype(np.int64)
    return {"input_ids": generator.integers(1, 100, (count, length)) * mask, "attention_mask": mask}


def encoder(folder):
    """An old export of a transformer block: opset 11, a mask of -3.4e38, a spelt-out norm, and outlier channels."""
    generator = np.random.default_rng(0)
    gain = np.where(np.arange(WIDTH) % 32, 1.0, 30.0)
    weights = {name: matrix(generator, WIDTH, WIDTH) / gain[:, None] for name in ("wq", "wk", "wv")}
    weights |= {"table": generator.normal(size=(100, WIDTH)), "gain": gain, "wo": matrix(generator, WIDTH, WIDTH)}
    weights |= {"bias": generator.normal(size=WIDTH) / 10, "one": 1.0, "two": 2.0, "root": 8.0, "epsilon": 1e-12}
    weights["lowest"] = np.finfo(np.float32).min
    graph = f"""(int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
        => (float[batch, tokens, {WIDTH}] hidden) {{
        embedded = Gather(table, input_ids)
        mean = ReduceMean<axes = [-1]>(embedded) centred = Sub(embedded, mean) squares = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squares) padded = Add(variance, epsilon) deviation = Sqrt(padded)
        unit = Div(centred, deviation) normed = Mul(unit, gain)
        wide = Unsqueeze<axes = [1]>(attention_mask) seen = Cast<to = 1>(wide) unseen = Sub(one, seen)
        mask = Mul(unseen, lowest)
        query = MatMul(normed, wq) key = MatMul(normed, wk) value = MatMul(normed, wv)
        keys = Transpose<perm = [0, 2, 1]>(key) products = MatMul(query, keys) scores = Div(products, root)
        masked = Add(scores, mask) attention = Softmax<axis = 2>(masked) mixed = MatMul(attention, value)
        projected = MatMul(mixed, wo) biased = Add(bias, projected) hidden = Add(biased, embedded) }}"""
    return write_case(folder, "encoder", graph, weights, tokens(), opset=11)


def convolutional(folder):
    generator = np.random.default_rng(0)
    shapes = {"w0": (16, 3, 3, 3), "w1": (16, 1, 3, 3), "w2": (32, 16, 1, 1), "w3": (WIDTH, 32), "w4": (32, 32, 1, 1)}
    weights = {name: generator.normal(scale=np.prod(s[1:]) ** -0.5, size=s) for name, s in shapes.items()}
    weights |= {"b0": generator.normal(size=16), "b3": generator.normal(size=WIDTH) / 10}
    graph = f"""(float[batch, 3, 12, 12] image) => (float[batch, {WIDTH}] features) {{
        c0 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, w0, b0) r0 = Relu(c0)
        c1 = Conv<group = 16, dilations = [2, 2], pads = [2, 2, 2, 2]>(r0, w1) r1 = Relu(c1)
        c2 = Conv(r1, w2) c3 = Conv(c2, w4) pooled = GlobalAveragePool(c3) flat = Flatten(pooled)
        features = Gemm<transB = 1>(flat, w3, b3) }}"""
    images = generator.normal(size=(64, 3, 12, 12)).astype(np.float32)
    return write_case(folder, "convolutional", graph, weights, {"image": images})


def residual(folder):
    """A stem, a block with a skip connection, and a depthwise convolution."""
    generator = np.random.default_rng(0)
    shapes = {"w0": (16, 3, 7, 7), "w1": (16, 16, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 1, 3, 3)}
    weights = {name: generator.normal(scale=np.prod(s[1:]) ** -0.5, size=s) for name, s in shapes.items()}
    graph = """(float[batch, 3, 12, 12] image) => (float[batch, 16, 4, 4] features) {
        stem = Conv(image, w0) skip = Relu(stem)
        first = Conv<pads = [1, 1, 1, 1]>(skip, w1) inner = Relu(first) second = Conv<pads = [1, 1, 1, 1]>(inner, w2)
        sum = Add(second, skip) block = Relu(sum) features = Conv<group = 16>(block, w3) }"""
    images = generator.normal(size=(64, 3, 12, 12)).astype(np.float32)
    return write_case(folder, "residual", graph, weights, {"image": images})


def chain(folder, name="chain", layers=4, fragile=(), output="embedding", batch="batch"):
    """Rotations, one after another. After a fragile one, a large part of the signal cancels, but its error doesn't."""
    generator = np.random.default_rng(0)
    weights, steps, value = {}, [], "x"
    for index in range(layers):
        rotation = np.linalg.qr(generator.normal(size=(WIDTH, WIDTH)))[0]
        weights[f"w{index}"] = rotation
        steps.append(f"layer{index} = MatMul({value}, w{index})")
        if index in fragile:
            weights |= {f"w{index}": rotation + 200 * np.eye(WIDTH), "large": 200.0}
            steps.append(f"echo{index} = Mul({value}, large) rest{index} = Sub(layer{index}, echo{index})")
        value = f"rest{index}" if index in fragile else f"layer{index}"
    body = " ".join([*steps, f"{output} = Identity({value})"])
    graph = f"(float[{batch}, {WIDTH}] x) => (float[{batch}, {WIDTH}] {output}) {{ {body} }}"
    return write_case(folder, name, graph, weights, features())


def fickle_classifier(folder):
    """Its logits share a large part, so their cosine stays near 1 while rounding scrambles their order."""
    generator = np.random.default_rng(0)
    common = np.linalg.qr(generator.normal(size=(WIDTH, 1)))[0]
    weights = {"w": common + matrix(generator, WIDTH, 10) / 300, "offset": np.full(10, 50.0)}
    graph = f"(float[batch, {WIDTH}] x) => (float[batch, 10] logits) {{ y = MatMul(x, w) logits = Add(y, offset) }}"
    return write_case(folder, "fickle", graph, weights, features())
