"""Paired tests written from their definitions, with the standard library alone.

Read from top to bottom:

    ttest_rel   the paired t-test (Student, 1908), then the t distribution that gives its p-value
    wilcoxon    the signed-rank test (Wilcoxon, 1945), then its exact and its approximate p-value
    holm        the correction for making several tests at once (Holm, 1979)

Both tests are two-sided and look only at the differences a - b. Samples are lists or one-dimensional arrays.
A test that has no answer raises `Undefined`; no result is ever NaN.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

MOST_EXACT_PAIRS = 50  # beyond this the signed-rank sum is close to normal


class Undefined(ValueError):
    """The samples are valid, but the test has no answer for them. The message is the reason."""


@dataclass(frozen=True)
class TTestResult:
    statistic: float  # positive when a is greater than b
    pvalue: float
    df: int
    effect: float  # Cohen's d_z: the mean difference, in standard deviations of the differences
    low: float  # the ends of the 95% confidence interval of the mean difference
    high: float


@dataclass(frozen=True)
class WilcoxonResult:
    statistic: float  # the smaller of the rank sums of the positive and of the negative differences
    pvalue: float
    n: int  # the pairs left after dropping those with no difference


def _differences(a: Iterable[float], b: Iterable[float]) -> list[float]:
    """a - b, with sizes that differ only by rounding made equal: 1.1 - 1 and 2.1 - 2 are a tie."""
    try:
        first, second = [float(x) for x in a], [float(y) for y in b]
    except TypeError as error:
        raise ValueError("a sample is not a flat sequence of numbers; pass lists or 1-D arrays") from error
    if len(first) != len(second):
        raise ValueError(f"the samples have {len(first)} and {len(second)} values; give each value a partner")
    pairs = list(zip(first, second, strict=True))
    for index, (x, y) in enumerate(pairs):
        if not math.isfinite(x - y):
            raise ValueError(f"the pair at index {index}, ({x}, {y}), has no finite difference; remove it")
    differences, size, slack = [x - y for x, y in pairs], 0.0, 0.0
    for index in sorted(range(len(pairs)), key=lambda index: abs(differences[index])):
        rounding = sum(map(math.ulp, pairs[index]))
        if abs(differences[index]) - size > rounding + slack:  # truly larger than the one before
            size, slack = abs(differences[index]), rounding
        differences[index] = math.copysign(size, differences[index])
    return differences


def ttest_rel(a: Iterable[float], b: Iterable[float]) -> TTestResult:
    """Is the mean of the differences zero?"""
    differences = _differences(a, b)
    n = len(differences)
    if n < 2:
        raise Undefined("fewer than two pairs")
    if not any(differences):
        raise Undefined("all differences are zero")
    if len(set(differences)) == 1:
        raise Undefined("the differences have no variance")
    mean, spread = statistics.mean(differences), statistics.stdev(differences)
    t, margin = mean / spread * math.sqrt(n), _t_critical(n - 1) * spread / math.sqrt(n)
    return TTestResult(t, _t_pvalue(t, n - 1), n - 1, mean / spread, mean - margin, mean + margin)


def _t_critical(df: int) -> float:
    """The t whose p-value is 0.05, by bisection. It is 12.7 for one degree of freedom, and falls."""
    low, high = 0.0, 13.0
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if _t_pvalue(middle, df) > 0.05 else (low, middle)
    return low


def _t_pvalue(t: float, df: int) -> float:
    """P(|T| >= |t|), which is the regularised incomplete beta function I_x(df/2, 1/2), x = df / (df + t^2).

    I_x(a, b) = x^a (1 - x)^b / (a B(a, b)) / fraction(a, b, x). A small tail is computed directly, never
    as 1 minus the rest, so a p-value of 1e-200 has as many correct digits as one of 0.05.
    """
    a, b = df / 2, 1 / 2
    x, rest = df / (df + t * t), t * t / (df + t * t)  # rest is 1 - x, without the cancellation
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    front = math.exp(-a * math.log1p(t * t / df) - log_beta) * math.sqrt(rest)
    if x < (a + 1) / (a + b + 2):  # where the fraction converges quickly
        return front / a / _beta_fraction(a, b, x)
    return 1 - front / b / _beta_fraction(b, a, rest)  # I_x(a, b) = 1 - I_(1-x)(b, a)


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The incomplete beta function's continued fraction, 1 + d_1 / (1 + d_2 / (1 + ...))."""
    # Lentz's method: track the ratios of successive numerators and of successive denominators.
    value, numerator_ratio, denominator_ratio = 1.0, 1.0, math.inf
    for m in itertools.count():
        previous = value
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))  # d_(2m+1)
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))  # d_(2m+2)
        for d in (odd, even):
            numerator_ratio = 1 + d / numerator_ratio
            denominator_ratio = 1 + d / denominator_ratio
            value *= numerator_ratio / denominator_ratio
        if math.isclose(value, previous, rel_tol=1e-14):
            break
    return value


def wilcoxon(a: Iterable[float], b: Iterable[float]) -> WilcoxonResult:
    """Are the differences symmetric about zero? Pairs with no difference are dropped."""
    pairs = _differences(a, b)
    differences = [difference for difference in pairs if difference]
    if not differences:
        raise Undefined("all differences are zero" if pairs else "no pairs")
    ranks = _ranks([abs(difference) for difference in differences])
    positive = sum(rank for rank, difference in zip(ranks, differences, strict=True) if difference > 0)
    w = float(min(positive, sum(ranks) - positive))
    lower_tail = _exact_tail(w, ranks) if len(ranks) <= MOST_EXACT_PAIRS else _normal_tail(w, ranks)
    return WilcoxonResult(w, min(1.0, 2 * lower_tail), len(ranks))


def _ranks(values: list[float]) -> list[float]:
    """Ranks from 1. Equal values share the mean of the places that they fill."""
    rank_of, smaller = {}, 0
    for value, count in sorted(Counter(values).items()):
        rank_of[value] = smaller + (count + 1) / 2
        smaller += count
    return [rank_of[value] for value in values]


def _exact_tail(w: float, ranks: list[float]) -> float:
    """P(W <= w), where W sums each rank with probability 1/2: count the subsets that reach each total."""
    subsets = [1] + [0] * round(2 * w)  # indexed by twice the total, because a tied rank can end in .5
    for rank in ranks:
        step = round(2 * rank)
        for total in reversed(range(step, len(subsets))):  # downwards, so that each rank is used once
            subsets[total] += subsets[total - step]
    return sum(subsets) / 2.0 ** len(ranks)


def _normal_tail(w: float, ranks: list[float]) -> float:
    """P(W <= w) for a normal with W's mean and variance. As in SciPy, there is no continuity correction."""
    mean = sum(ranks) / 2
    # The textbook's n(n+1)(2n+1)/24 - sum(t^3 - t)/48, over groups of t ties, is this same number.
    variance = math.fsum(rank * rank for rank in ranks) / 4
    return math.erfc((mean - w) / math.sqrt(2 * variance)) / 2


def holm(pvalues: Iterable[float]) -> list[float]:
    """Adjusted p-values, in the order given. Rejecting those below alpha keeps the chance of any false
    rejection below alpha, however the tests depend on each other."""
    raw = [float(p) for p in pvalues]
    for p in raw:
        if not 0 <= p <= 1:
            raise ValueError(f"{p} is not a p-value; pass numbers from 0 to 1 and leave undefined tests out")
    adjusted, largest = [0.0] * len(raw), 0.0
    for place, index in enumerate(sorted(range(len(raw)), key=lambda index: raw[index])):
        # The smallest of m is multiplied by m, the next by m - 1, and none may overtake a smaller one.
        largest = max(largest, (len(raw) - place) * raw[index])
        adjusted[index] = min(1.0, largest)
    return adjusted
