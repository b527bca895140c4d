"""Generated dense networks, which need no download."""

import numpy as np
import onnx

LAYER_WIDTHS = {"tiny": (16, 32, 16), "ranker": (256, 2048, 2048, 2048, 2048, 2048, 16)}


def dense_network(widths: tuple[int, ...]) -> onnx.ModelProto:
    """x -> MatMul -> Relu -> ... -> MatMul -> y, with seeded weights."""
    layers = len(widths) - 1
    steps = [f"m{n} = MatMul(a{n}, w{n}) a{n + 1} = Relu(m{n})" for n in range(layers - 1)]
    body = " ".join([*steps, f"y = MatMul(a{layers - 1}, w{layers - 1})"]).replace("(a0,", "(x,")
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> '
        f"dense (float[batch, {widths[0]}] x) => (float[batch, {widths[-1]}] y) {{ {body} }}"
    )
    generator = np.random.default_rng(1)
    for n in range(layers):
        weight = generator.normal(scale=widths[n] ** -0.5, size=widths[n : n + 2]).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{n}"))
    return model
