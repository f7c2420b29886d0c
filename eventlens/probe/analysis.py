"""The study's tests (its section 3 and appendix A.4, A.5), and one that it lacks: the test across stories.

Every test is paired, segmentation against control, so a positive t means more attention in segmentation.
Axes: N stories, L layers, H heads.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import pos_tags
import stats
from eventlens import console
from eventlens.probe.results import Result

Array = NDArray[np.float64]
ALPHA = 0.05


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


# Saying it


def p_value(p: float) -> str:
    return f"{p:.4f}" if p >= 0.0001 else "<0.0001"


def t_cells(test: dict[str, Any]) -> list[str]:
    if "undefined" in test:
        return [f"undefined: {test['undefined']}", "", ""]
    return [f"{test['t']:.2f}", str(test["df"]), p_value(test["p"])]


def tables(tests: dict[str, Any], replies: list[dict[str, Any]]) -> dict[str, list[list[str]]]:
    """Rows of text by title, for the terminal and the report alike."""
    across = [["Tag", "stories", "change", "t", "df", "p", "Holm's p", "effect d"]]
    for tag, test in tests["stories"].items():
        change = f"{test['segmentation'] / test['control'] - 1:+.1%}" if test["control"] else ""
        rest = [p_value(test["holm"]), f"{test['effect']:.2f}"] if "holm" in test else ["", ""]
        across.append([tag, str(test["n"]), change, *t_cells(test), *rest])
    ranks = [["Tag", "stories", f"layers with p < {ALPHA}, from 1"]]
    for tag, layers in tests["wilcoxon"].items():
        found = [str(layer) for layer, test in enumerate(layers, start=1) if (test["p"] or 1) < ALPHA]
        reason = all(test["p"] is None for test in layers) and f"undefined: {layers[0]['undefined']}"
        ranks.append([tag, str(tests["stories"][tag]["n"]), reason or " ".join(found) or "none"])
    if len({tuple(row[1:]) for row in ranks[1:]}) == 1:
        ranks[1:] = [["all", *ranks[1][1:]]]
    header = ["Tag", "t", "df", "p"]
    return ({"Replies": reply_table(replies)} if replies else {}) | {
        "Across layers (Table 2)": [
            header,
            *([tag, *t_cells(test)] for tag, test in tests["layers"].items()),
        ],
        "Across layers and heads (Table 3)": [
            header,
            *([tag, *t_cells(test)] for tag, test in tests["heads"].items()),
        ],
        "Wilcoxon's test in each layer, uncorrected (section 3.2)": ranks,
        "Across tags (A.5)": [header, ["all", *t_cells(tests["overall"])]],
        "Across stories": across,
    }


def conclusion(tests: dict[str, Any], stories: int) -> list[str]:
    """What the data supports, and no more."""
    lines = [
        "Tables 2 and 3 treat layers and heads as independent samples, so they describe these texts only."
    ]
    if tests["absent"]:
        lines.append(f"Undefined, being absent from these stories: {', '.join(tests['absent'])}.")
    if stories == 1:
        return [
            *lines,
            "One story supports no claim about stories in general. Probe several, such as the bundled six.",
        ]
    if stories < 6:
        lines.append(f"With {stories} stories Wilcoxon's test cannot reach p < {ALPHA}; that takes six.")
    found = {tag: test["t"] for tag, test in tests["stories"].items() if test.get("holm", 1) < ALPHA}
    opening = f"Across the {stories} stories, at p < {ALPHA} after Holm's correction,"
    if not found:
        return [*lines, f"{opening} no tag's attention differs. That does not show that there is no effect."]
    sides = {
        "more": [tag for tag in found if found[tag] > 0],
        "less": [tag for tag in found if found[tag] < 0],
    }
    claims = [f"{side} attention to {', '.join(tags)}" for side, tags in sides.items() if tags]
    return [*lines, f"{opening} segmentation gives {' and '.join(claims)}."]


def method(results: list[Result]) -> list[str]:
    """What was measured, and on which tags."""
    settings = results[0].details.get("settings")
    if not settings:
        return [f"Saved arrays of {len(results)} stories, with no record of how they were made."]
    measure = {"received": "attention received", "output": "the norm of the attention output"}[
        settings["measure"]
    ]
    reply = {
        "replay": "Replies are replayed: our controlled form, not the study's. Both conditions copy "
        "the story exactly, one with line breaks between events, and only its own words count as queries.",
        "generate": "Replies are generated, as in the study. Every query counts, so length matters.",
    }[settings["reply"]]
    sources: dict[str, list[str]] = {}
    for result in results:
        sources.setdefault(result.details["tag_source"], []).append(result.story)
    tags = "; ".join(f"{source} for {', '.join(stories)}" for source, stories in sources.items())
    unbroken = [result.story for result in results if not result.details["boundaries"]]
    if unbroken and settings["reply"] == "replay":
        reply += f" No boundary was found in {', '.join(unbroken)}, so there only the prompts differ."
    model = f"{settings['model']} in {settings['dtype']}"
    return [
        f"{model}: {measure}, with words matched to tokens by {settings['align']}.",
        reply,
        f"Tags: {tags}.",
    ]


def reply_table(replies: list[dict[str, Any]]) -> list[list[str]]:
    rows = [
        [
            r["story"],
            r["condition"],
            str(r["prompt_tokens"]),
            str(r["reply_tokens"]),
            f"{r['faithfulness']:.2f}",
        ]
        for r in replies
    ]
    return [["Story", "condition", "prompt tokens", "reply tokens", "faithfulness"], *rows]


def summary(results: list[Result], tests: dict[str, Any], replies: list[dict[str, Any]]) -> str:
    parts = [f"{title}\n{console.table(rows)}" for title, rows in tables(tests, replies).items()]
    return "\n\n".join(["\n".join(method(results)), *parts, "\n".join(conclusion(tests, len(results)))])
