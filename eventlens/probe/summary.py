"""A probe's method, tests and conclusion in words and tables, for the terminal and the report alike."""

from typing import Any

from eventlens import console
from eventlens.probe.results import Result

ALPHA = 0.05


def p_value(p: float) -> str:
    return f"{p:.4f}" if p >= 0.0001 else "<0.0001"


def t_cells(test: dict[str, Any]) -> list[str]:
    if "undefined" in test:
        return [f"undefined: {test['undefined']}", "", ""]
    return [f"{test['t']:.2f}", str(test["df"]), p_value(test["p"])]


def tables(tests: dict[str, Any], replies: list[dict[str, Any]]) -> dict[str, list[list[str]]]:
    """Rows of text by title."""
    across = [["Tag", "stories", "change", "t", "df", "p", "Holm's p", "effect d"]]
    for tag, test in tests["stories"].items():
        change = f"{test['segmentation'] / test['control'] - 1:+.1%}" if test["control"] else ""
        rest = [p_value(test["holm"]), f"{test['effect']:.2f}"] if "holm" in test else ["", ""]
        across.append([tag, str(test["n"]), change, *t_cells(test), *rest])
    ranks = [["Tag", "stories", f"layers (numbered from 1) with p < {ALPHA}"]]
    for tag, layers in tests["wilcoxon"].items():
        found = [str(layer) for layer, test in enumerate(layers, start=1) if (test["p"] or 1) < ALPHA]
        reason = all(test["p"] is None for test in layers) and f"undefined: {layers[0]['undefined']}"
        ranks.append([tag, str(tests["stories"][tag]["n"]), reason or " ".join(found) or "none"])
    if len({tuple(row[1:]) for row in ranks[1:]}) == 1:
        ranks[1:] = [["all", *ranks[1][1:]]]

    def t_rows(by_name: dict[str, Any]) -> list[list[str]]:
        return [["Tag", "t", "df", "p"], *([name, *t_cells(test)] for name, test in by_name.items())]

    return ({"Replies": reply_table(replies)} if replies else {}) | {
        "Across layers (Table 2)": t_rows(tests["layers"]),
        "Across layers and heads (Table 3)": t_rows(tests["heads"]),
        "Wilcoxon's test in each layer, uncorrected (section 3.2)": ranks,
        "Across tags (A.5)": t_rows({"all": tests["overall"]}),
        "Across stories": across,
    }


def conclusion(tests: dict[str, Any], stories: int) -> list[str]:
    """What the data supports, and no more."""
    lines = [
        "Tables 2 and 3 treat layers and heads as independent samples, so they describe these texts only."
    ]
    if tests["absent"]:
        lines.append(f"Undefined, with no token matched in these stories: {', '.join(tests['absent'])}.")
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
    measure = "attention received" if settings["measure"] == "received" else "the norm of attention's output"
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
    keys = ("story", "condition", "prompt_tokens", "reply_tokens")
    rows = [[*(str(reply[key]) for key in keys), f"{reply['faithfulness']:.2f}"] for reply in replies]
    return [["Story", "condition", "prompt tokens", "reply tokens", "faithfulness"], *rows]


def text(results: list[Result], tests: dict[str, Any], replies: list[dict[str, Any]]) -> str:
    parts = [f"{title}\n{console.table(rows)}" for title, rows in tables(tests, replies).items()]
    return "\n\n".join(["\n".join(method(results)), *parts, "\n".join(conclusion(tests, len(results)))])
