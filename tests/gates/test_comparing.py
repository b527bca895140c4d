import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from analyzer.golden.cases import Case, CaseStep
from analyzer.golden.comparing import compare_case, compare_tensor, describe_mismatches
from analyzer.golden.noise import fit_to_noise
from analyzer.golden.rules import OutputRule, complete_rules, parse_rule_options, toothless_rules
from perf.clients.base import Answer
from repotool.errors import RepotoolError

NUMERIC_RULES = [OutputRule(exact=True), OutputRule(atol=1e30, rtol=1e30), OutputRule(cosine=0.01), OutputRule(top_k=3)]
VALUES = arrays(np.float32, (2, 5), elements=st.floats(-1e3, 1e3, width=32))


def mismatches(expected, actual, rule):
    return list(compare_tensor("y", np.asarray(expected), np.asarray(actual), rule))


def stream(*pieces):
    return [{"y": np.array([piece], object)} for piece in pieces]


def compare_streams(expected, actual, rule):
    return compare_case(Case("c", [CaseStep({}, expected)]), [Answer(actual)], {"y": rule}, streams=True)


@pytest.mark.parametrize("rule", NUMERIC_RULES, ids=str)
@pytest.mark.parametrize(
    ("expected", "actual"), [(2, np.nan), (np.nan, 2), (np.nan, np.nan), (2, np.inf), (np.inf, -np.inf)]
)
def test_no_rule_lets_nan_or_a_stray_infinity_pass(rule, expected, actual):
    (found,) = mismatches([[1.0, expected, 3.0]], [[1.0, actual, 3.0]], rule)
    assert found.text.startswith("y[0, 1] is")


@pytest.mark.parametrize("rule", NUMERIC_RULES, ids=str)
def test_masked_scores_pass_where_both_have_them(rule):
    assert not mismatches([[1.0, -np.inf, 3.0]], [[1.0, -np.inf, 3.0]], rule)


def test_allowed_nan_must_be_in_the_same_place():
    rule = OutputRule(atol=0.1, allow_nan=True)
    assert not mismatches([1.0, np.nan], [1.0, np.nan], rule)
    assert mismatches([1.0, np.nan], [np.nan, 1.0], rule)


def test_a_failure_names_the_worst_element():
    (found,) = mismatches([[1.0, 2.0], [3.0, 4.0]], [[1.2, 2.0], [3.5, 4.0]], OutputRule(atol=0.01))
    assert found.text.startswith("y[1, 0] is 3.5, expected 3.0 (2 of 4")
    assert found.would_pass == "atol=0.5"


@given(
    VALUES,
    VALUES,
    st.sampled_from(
        [OutputRule(exact=True), OutputRule(atol=1e-3, rtol=1e-3), OutputRule(cosine=0.999), OutputRule(top_k=2)]
    ),
)
def test_the_tolerance_that_would_pass_does(expected, actual, rule):
    for found in mismatches(expected, actual, rule):
        if found.would_pass:
            assert not mismatches(expected, actual, parse_rule_options([found.would_pass])[""])


def test_large_integers_are_compared_exactly():
    assert mismatches([2**60], [2**60 + 1], OutputRule(exact=True))


def test_shapes_are_never_broadcast():
    assert mismatches([[1.0, 1.0]], [1.0, 1.0], OutputRule(atol=1))[0].test == "shape"


def test_the_default_tolerance_follows_the_type_and_ignores_masked_scores():
    values = [[0.5, -0.5, 0.5, -1e4]]
    rules = complete_rules({}, {kind: [np.array(values).astype(kind)] for kind in ("float16", "float32", "int32")})
    assert rules == {
        "float16": OutputRule(atol=0.005, rtol=1e-2, scaled=True),
        "float32": OutputRule(atol=5e-5, rtol=1e-4, scaled=True),
        "int32": OutputRule(exact=True),
    }


def test_a_variant_may_not_change_a_clear_answer_even_at_a_high_cosine():
    expected, actual = np.full((1, 1000), -5.0), np.full((1, 1000), -5.0)
    expected[0, :2], actual[0, :2] = (3, 1), (1, 3)
    rule = complete_rules({}, {"logits": [expected]}, for_variant=True)["logits"]
    assert [found.test for found in mismatches(expected, actual, rule)] == ["top_k"]


def test_text_is_compared_whatever_its_pieces():
    expected, cut_in_a_character = stream("naïve".encode(), b" cat"), stream(b"na\xc3", b"\xafve c", b"at")
    assert not compare_streams(expected, cut_in_a_character, OutputRule(text=True))
    assert compare_streams(expected, cut_in_a_character, OutputRule(exact=True))


def test_a_prefix_must_be_shared_for_its_whole_length():
    expected = stream(b"The cat", b" sat down")
    assert not compare_streams(expected, stream(b"The cat sat up"), OutputRule(prefix=12))
    assert compare_streams(expected, stream(b"The cat sat up"), OutputRule(prefix=13))[0].would_pass == "prefix=12"
    assert compare_streams(expected, stream(b"The cat"), OutputRule(prefix=12))
    assert compare_streams(expected, [], OutputRule(prefix=1))


def test_one_line_gives_the_worst_of_all_cases():
    cases = [Case(name, [CaseStep({}, [{"y": np.zeros(1)}])]) for name in "abc"]
    answers = [[Answer([{"y": np.array([error])}])] for error in (0.2, 0.9, 0.0)]
    found = [
        each
        for pair in zip(cases, answers, strict=True)
        for each in compare_case(*pair, {"y": OutputRule(atol=0.1)}, False)
    ]
    (line,) = describe_mismatches(found)
    assert line.startswith("In 'b', the worst of 2 cases") and line.endswith("atol=0.9 would pass.")


@pytest.mark.parametrize(
    ("alone", "batched", "fitted"),
    [
        (0, 0, OutputRule(atol=1e-4, rtol=0)),
        (2**-7, 0, OutputRule(atol=0.032, rtol=0)),
        (0, 2**-12, OutputRule(atol=0.00098, rtol=0)),
        (0, 2**-7, OutputRule(atol=1e-4, rtol=0)),  # A leak must not be taken for noise.
        (0.5, 0, OutputRule(ignore=True)),
    ],
)
def test_recording_allows_for_the_models_own_noise(alone, batched, fitted):
    case = Case("c", [CaseStep({}, [{"y": np.ones(3)}])])
    runs = ([(case, [Answer([{"y": np.ones(3) + noise}])])] for noise in (alone, batched))
    assert fit_to_noise("y", OutputRule(atol=1e-4, rtol=0), *runs)[0] == fitted


@pytest.mark.parametrize(
    "option", ["cosin=0.9", "cosine=2", "atol=-1", "atol=NaN", "top_k=0", "top_k=1.5", "atol=a", "atol", "tie=1"]
)
def test_a_slip_in_a_rule_is_refused(option):
    with pytest.raises(RepotoolError, match="--compare"):
        parse_rule_options([option])


def default_rule(arrays):
    return complete_rules({}, {"y": arrays})["y"]


@pytest.mark.parametrize(("dtype", "large"), [("float16", 600), ("float32", 1e6)])
@pytest.mark.parametrize("shape", [(1, 5), (1, 30, 5), (1, 5, 30)])
@pytest.mark.parametrize("cases", [1, 16])
def test_a_score_beside_large_values_has_a_tolerance_of_its_own(dtype, large, shape, cases):
    values = np.random.default_rng(0).uniform(0.2, 1, (cases, *shape)) * large
    scores = np.moveaxis(values, 1 + shape.index(5), 0)[4]
    scores /= large
    expected = list(values.astype(dtype))
    rule = default_rule(expected)
    scores *= 0.8
    assert all(mismatches(*pair, rule) for pair in zip(expected, values.astype(dtype), strict=True))
    # As the first files have it.
    assert complete_rules({"y": OutputRule(atol=rule.atol, rtol=rule.rtol)}, {"y": expected})["y"] == rule


def test_masks_that_fill_an_output_do_not_widen_its_tolerance():
    random = np.random.default_rng(0)
    expected = np.where(random.random((16, 1, 50)) < 0.7, -1e9, random.normal(size=(16, 1, 50))).astype(np.float32)
    assert mismatches(expected[0], expected[0] + 0.01, default_rule(list(expected)))


@pytest.mark.parametrize("activation", [lambda x: x, lambda x: np.maximum(x - 1, 0), lambda x: np.exp(5 * x)])
def test_another_order_of_summing_passes_the_default_tolerance(activation):
    random = np.random.default_rng(0)
    inputs, weights = random.normal(size=(16, 1, 512)), random.normal(size=(512, 1000)) / 512**0.5
    expected = activation(inputs @ weights).astype(np.float32)
    actual, rule = activation(inputs.astype(np.float32) @ weights.astype(np.float32)), default_rule(list(expected))
    assert not any(mismatches(*pair, rule) for pair in zip(expected, actual, strict=True))


@pytest.mark.parametrize(
    ("option", "values", "toothless"),
    [
        *((option, [[1, 2, 3, 4]], True) for option in ("top_k=4", "top_k=1,tie=3", "atol=4", "rtol=1")),
        *((option, [[1, 2, 3, 4]], False) for option in ("top_k=3", "atol=3", "top_k=9,rtol=0.5", "cosine=0.9")),
        ("cosine=0.9", [[5]], True),
        ("atol=0.1", [[0, 0]], False),
    ],
)
def test_a_comparison_that_cannot_fail_is_found(option, values, toothless):
    rules = {"y": parse_rule_options([option])[""]}
    assert any(toothless_rules(rules, {"y": [np.array(values, float)]})) == toothless
