import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from repotool.graphs.files import load_graph
from repotool.precision import Precision
from repotool.quantize.fast_fp8 import with_fast_fp8
from repotool.quantize.rounding import GRIDS, error_feedback, round_weights
from tests.support.engine_models import write_case


@given(arrays(np.float32, 50, elements=st.floats(-448, 448, width=32) | st.floats(-0.125, 0.125, width=32)))
def test_fast_fp8_rounding_equals_a_cast(values):
    grid = GRIDS[Precision.FP8]
    np.testing.assert_array_equal(grid.nearest(values), values.astype(grid.dtype).astype(np.float32))


@pytest.mark.parametrize("precision", GRIDS)
@pytest.mark.parametrize(("groups", "depth"), [(1, 301), (3, 27)])
def test_passing_errors_on_beats_nearest_rounding_on_new_inputs(precision, groups, depth):
    generator, grid = np.random.default_rng(0), GRIDS[precision]
    mixing = generator.normal(size=(8, groups * depth))
    seen, unseen = (generator.normal(size=(2, 2000, 8)) @ mixing + generator.normal(size=(2, 2000, 1)) / 9).astype("f")
    matrix = generator.normal(size=(groups, depth, 20)).astype("f")
    scales = grid.scale_for(np.abs(matrix).max(axis=1, keepdims=True), Precision.FP32)

    def error(codes):
        return np.linalg.norm(unseen.reshape(2000, groups, depth).swapaxes(0, 1) @ (codes * scales - matrix))

    codes = round_weights(matrix, scales, grid, error_feedback(seen, groups))
    np.testing.assert_array_equal(codes, codes.astype(grid.dtype).astype("f"))
    assert error(codes) < 0.8 * error(grid.nearest(matrix / scales))


def test_the_searchs_fast_fp8_equals_the_real_nodes(tmp_path):
    values = np.random.default_rng(0).standard_cauchy(size=(500, 64)).astype("f") / 10
    body = "q = QuantizeLinear<output_dtype = 17>(x, scale) y = DequantizeLinear(q, scale)"
    case = write_case(tmp_path, "pair", f"(float[n, 64] x) => (float[n, 64] y) {{ {body} }}", {"scale": 0.3}, {}, 21)
    graph = load_graph(case.model, tmp_path)
    real, fast = (each.open().run({"x": values})["y"] for each in (graph, with_fast_fp8(graph)))
    assert np.mean(real == fast) > 0.9999
