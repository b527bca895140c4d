import numpy as np
import pytest

from repotool.tensors.compare import cosines, count_non_finite, largest_error, top_k_agreement


def test_cosines_are_by_row_and_zeros_match_only_zeros():
    expected, actual = np.array([[1, 0], [1, 0], [0, 0], [0, 0]]), np.array([[5, 0], [1, 1], [0, 0], [1, 0]])
    assert cosines(expected, actual) == pytest.approx([1, 0.5**0.5, 1, 0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_never_passes(value):
    expected, actual = np.array([[0.0, 0.0]]), np.array([[value, 0.0]])
    assert np.isnan(cosines(expected, actual)).all()
    assert largest_error(expected, actual).size == np.inf
    assert count_non_finite(expected, actual) == 1


def test_a_shared_infinity_is_a_masked_score_but_a_shared_nan_is_a_fault():
    masked, broken = np.array([[1, -np.inf]]), np.array([[1, np.nan]])
    assert (cosines(masked, masked), largest_error(masked, masked).size, count_non_finite(masked, masked)) == (1, 0, 0)
    assert (count_non_finite(broken, broken), top_k_agreement(broken, broken)) == (1, 0)


def test_the_largest_error_is_located_and_unsigned_values_do_not_wrap():
    error = largest_error(np.array([[1, 2], [3, 4]], np.uint8), np.array([[1, 2], [9, 5]], np.uint8))
    assert (error.size, error.index) == (6, (1, 0))


def test_top_k_allows_for_ties():
    expected, actual = np.array([[3, 3, 1, 0], [4, 3, 2, 1]]), np.array([[2, 3, 1, 0], [1, 4, 3, 2]])
    assert top_k_agreement(expected, actual).tolist() == [1, 0]
    assert top_k_agreement(expected, actual, k=2).tolist() == [1, 0.5]
