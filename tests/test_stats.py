"""stats.py against SciPy, closed forms and the definitions."""

import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import stats

seeded = settings(derandomize=True, deadline=None, max_examples=60)
seeds = st.integers(0, 2**32 - 1)


def close(expected):
    """Relative: an absolute tolerance would accept any answer in a far tail."""
    return pytest.approx(expected, rel=1e-9, abs=1e-300)


@seeded
@given(seeds, st.integers(2, 8) | st.integers(9, 2000), st.floats(-1, 1) | st.floats(-1e3, 1e3))
def test_ttest_equals_scipy(seed, n, shift):
    a, b = np.random.default_rng(seed).normal(size=(2, n))
    a += shift
    result, expected = stats.ttest_rel(a, b), scipy.stats.ttest_rel(a, b)
    assert result.statistic == close(expected.statistic)
    assert result.pvalue == close(expected.pvalue)
    assert (result.low, result.high) == pytest.approx(expected.confidence_interval(), abs=1e-8)
    assert result.df == expected.df
    assert result.effect == close(np.mean(a - b) / np.std(a - b, ddof=1))


@pytest.mark.parametrize("df", [1, 2, 5, 31, 1023, 10**5])
def test_t_distribution_equals_scipy_from_the_centre_to_the_far_tail(df):
    for t in [0, 1e-200, *np.geomspace(1e-4, 1e15, 100), *np.linspace(1, 37, 145)]:
        assert stats._t_pvalue(float(t), df) == close(2 * scipy.stats.t.sf(t, df))


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_ttest_does_not_depend_on_the_unit(scale):
    a, b = np.array([1.0, 4.0, 2.5]), np.array([0.5, 1.0, 3.0])
    assert stats.ttest_rel(a * scale, b * scale).pvalue == close(scipy.stats.ttest_rel(a, b).pvalue)


@seeded
@given(seeds, st.integers(1, 50), st.floats(-4, 4))
def test_wilcoxon_is_exact_up_to_50_pairs(seed, n, shift):
    a, b = np.random.default_rng(seed).normal(size=(2, n))
    result, expected = stats.wilcoxon(a + shift, b), scipy.stats.wilcoxon(a + shift, b, method="exact")
    assert (result.statistic, result.pvalue, result.n) == (expected.statistic, close(expected.pvalue), n)


@settings(seeded, max_examples=30)
@given(st.lists(st.integers(-3, 4), min_size=2, max_size=8))
def test_wilcoxon_with_ties_and_zeros_equals_trying_every_sign(differences):
    assume(any(differences))
    result = stats.wilcoxon(differences, [0] * len(differences))
    expected = scipy.stats.wilcoxon(differences, method=scipy.stats.PermutationMethod())
    assert (result.statistic, result.pvalue) == (expected.statistic, close(expected.pvalue))
    assert result.n == np.count_nonzero(differences)


@seeded
@given(
    st.lists(st.tuples(st.integers(-30, 30), st.integers(-30, 30)), min_size=1), st.sampled_from([3, 10, 1e7])
)
def test_differences_that_are_equal_but_for_rounding_are_ties(pairs, divisor):
    a, b = np.array(pairs).T
    assume((a != b).any())
    assert stats.wilcoxon(a / divisor, b / divisor) == stats.wilcoxon(a, b)


@pytest.mark.parametrize("wins", [0, 7, 25, 49])
def test_wilcoxon_of_50_tied_pairs_is_the_sign_test_however_many_zeros_there_are(wins):
    result = stats.wilcoxon([1] * wins + [-1] * (50 - wins) + [0] * 10, [0] * 60)
    assert result.pvalue == close(scipy.stats.binomtest(wins, 50).pvalue)


@seeded
@given(seeds, st.just(51) | st.integers(52, 2000), st.floats(-3, 3), st.sampled_from([0, 1, 12]))
def test_wilcoxon_is_normal_with_the_tie_correction_beyond_50_pairs(seed, n, shift, decimals):
    differences = np.random.default_rng(seed).normal(shift, size=n).round(decimals)
    assume(np.count_nonzero(differences) > 50)
    result = stats.wilcoxon(differences, np.zeros(n))
    expected = scipy.stats.wilcoxon(differences, method="asymptotic")
    assert (result.statistic, result.pvalue) == (expected.statistic, close(expected.pvalue))


@seeded
@given(st.lists(st.floats(0, 1) | st.sampled_from([0.01, 0.02]), max_size=7))
def test_holm_equals_closed_testing_with_bonferroni(pvalues):
    """A hypothesis falls only when Bonferroni rejects every family that contains it."""
    m = len(pvalues)
    families = [[i for i in range(m) if mask >> i & 1] for mask in range(1, 2**m)]
    bonferroni = [(family, len(family) * min(pvalues[i] for i in family)) for family in families]
    expected = [min(1, max(p for family, p in bonferroni if i in family)) for i in range(m)]
    assert stats.holm(pvalues) == close(expected)


@pytest.mark.parametrize(
    ("test", "a", "b", "reason"),
    [
        (stats.ttest_rel, [], [], "fewer than two pairs"),
        (stats.ttest_rel, [1], [2], "fewer than two pairs"),
        (stats.ttest_rel, [1, 2], [1, 2], "all differences are zero"),
        (stats.ttest_rel, [2, 3, 4], [1, 2, 3], "no variance"),
        (stats.ttest_rel, [1.1, 2.1, 30.1], [1, 2, 30], "no variance"),
        (stats.wilcoxon, [], [], "no pairs"),
        (stats.wilcoxon, [1, 2], [1, 2], "all differences are zero"),
    ],
)
def test_an_undefined_test_gives_its_reason(test, a, b, reason):
    with pytest.raises(stats.Undefined, match=reason):
        test(a, b)


@pytest.mark.parametrize("test", [stats.ttest_rel, stats.wilcoxon])
@pytest.mark.parametrize(
    ("a", "cause"),
    [([1, math.nan], "finite"), ([math.inf, 1], "finite"), ([1, 2, 3], "3 and 2"), (np.eye(2), "flat")],
)
def test_bad_samples_are_an_error_and_not_an_undefined_test(test, a, cause):
    with pytest.raises(ValueError, match=cause) as error:
        test(a, [0, 0])
    assert not isinstance(error.value, stats.Undefined)


@pytest.mark.parametrize("p", [-0.1, 1.1, math.nan])
def test_holm_refuses_what_is_not_a_pvalue(p):
    with pytest.raises(ValueError, match="not a p-value"):
        stats.holm([0.5, p])
