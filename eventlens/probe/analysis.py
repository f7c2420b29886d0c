"""The study's tests (its section 3 and appendix A.4, A.5), and one that it lacks: the test across stories.

Every test is paired, segmentation against control, so a positive t means more attention in segmentation.
Axes: N stories, L layers, H heads.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import pos_tags
import stats
from eventlens.probe.results import Result

Array = NDArray[np.float64]


def paired(results: list[Result]) -> dict[str, tuple[Array, Array]]:
    """For each tag, both conditions as [N, L, H], over the stories that have it in both."""
    pairs = {}
    for tag in sorted({tag for result in results for tag in result.arrays["control"]}):
        having = [r.arrays for r in results if all(tag in arrays for arrays in r.arrays.values())]
        if having:
            pairs[tag] = (
                np.stack([a["segmentation"][tag] for a in having]),
                np.stack([a["control"][tag] for a in having]),
            )
    return pairs


def undefined(reason: object) -> dict[str, Any]:
    return {"t": None, "df": None, "p": None, "undefined": str(reason)}


def t_test(a: Any, b: Any, unit: str) -> dict[str, Any]:
    if len(a) < 2:
        return undefined(f"too few {unit}")
    try:
        test = stats.ttest_rel(a, b)
    except stats.Undefined as reason:
        return undefined(reason)
    return {"t": test.statistic, "df": test.df, "p": test.pvalue, "effect": test.effect}


def signed_ranks(a: Any, b: Any) -> dict[str, Any]:
    if len(a) < 2:
        return {"w": None, "p": None, "n": len(a), "undefined": "too few stories"}
    try:
        test = stats.wilcoxon(a, b)
    except stats.Undefined as reason:
        return {"w": None, "p": None, "n": 0, "undefined": str(reason)}
    return {"w": test.statistic, "p": test.pvalue, "n": test.n}


def run_tests(results: list[Result]) -> dict[str, Any]:
    pairs = paired(results)
    tests: dict[str, Any] = {"heads": {}, "layers": {}, "wilcoxon": {}, "stories": {}}
    for tag, (a, b) in pairs.items():
        tests["heads"][tag] = t_test(a.mean(0).ravel(), b.mean(0).ravel(), "heads")  # Table 3
        tests["layers"][tag] = t_test(a.mean((0, 2)), b.mean((0, 2)), "layers")  # Table 2, on Eq. 1
        tests["wilcoxon"][tag] = list(map(signed_ranks, a.mean(2).T, b.mean(2).T))  # section 3.2
        # Eq. 3 is a tag's mean over all layers and heads: one number for each story and condition.
        # Departure: heads and layers of one model are not independent samples. Stories are.
        tests["stories"][tag] = t_test(a.mean((1, 2)), b.mean((1, 2)), "stories")
        tests["stories"][tag] |= {"n": len(a), "segmentation": a.mean(), "control": b.mean()}
    defined = [test for test in tests["stories"].values() if test["p"] is not None]
    for test, corrected in zip(defined, stats.holm([test["p"] for test in defined]), strict=True):
        test["holm"] = corrected
    # A.5. Departure: paired like the others; the paper's t = 1.96 counts a story with AUX on one side.
    tests["overall"] = t_test(
        [a.mean() for a, _ in pairs.values()], [b.mean() for _, b in pairs.values()], "tags"
    )
    tests["absent"] = [tag for tag in pos_tags.TAGS if tag not in pairs]
    return tests
