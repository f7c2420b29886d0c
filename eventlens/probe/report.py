"""A probe's results as tables and files. The sentences and figures are in templates/probe.*."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from eventlens import files
from eventlens.probe import experiment
from eventlens.probe.experiment import ALPHA, Result
from eventlens.probe.folder import FORMAT

COMPARISONS = {"stories": "one pair of prompts", "wordings": "wordings that vary"}
COLUMNS = ["n", "segmentation", "control", "low", "high", "t", "df", "p", "holm"]


def publish(results: list[Result], tests: dict[str, Any], folder: Path) -> tuple[dict[str, Any], str]:
    """Write results.json, tests.csv and report.html. Gives the JSON and the text for the terminal."""
    replies = [reply for result in results for reply in result.details.get("replies", [])]
    record = {
        "format": FORMAT,
        "settings": results[0].details.get("settings"),
        "stories": [result.story for result in results],
        "tag_sources": {result.story: result.details["tag_source"] for result in results if result.details},
        "replies": [{key: value for key, value in reply.items() if key != "text"} for reply in replies],
        "tests": tests,
    }
    files.write_json(folder / "results.json", record)
    rows = [[key, tag, *map(test.get, COLUMNS)] for key in COMPARISONS for tag, test in tests[key].items()]
    files.write_csv(folder / "tests.csv", [["across", "tag", *COLUMNS], *rows])

    pairs, shown = experiment.paired([result.arrays for result in results]), tables(tests, replies)
    changes = {COMPARISONS[k]: [change(tests[k].get(tag)) for tag in pairs] for k in COMPARISONS if tests[k]}
    text = files.render("probe.txt", **record, results=results, tables=shown, alpha=ALPHA).strip()
    shaded = {result.story: story_view(result.details) for result in results if result.details}
    values = {"said": text.split("\n\n"), "tables": shown, "pairs": pairs, "changes": changes}
    files.write_page(folder / "report.html", "probe.html", **record, **values, shaded=shaded)
    return record | {"folder": str(folder)}, text


def change(test: dict[str, Any] | None) -> list[float]:
    """The mean difference and the ends of its interval, in percent of the control's attention."""
    if not test or not test["control"]:
        return [0, 0, 0]
    mean = test["segmentation"] - test["control"]
    return [100 * x / test["control"] for x in (mean, test.get("low", mean), test.get("high", mean))]


def p_value(p: float) -> str:
    return f"{p:.4f}" if p >= 0.0001 else "<0.0001"


def t_cells(test: dict[str, Any]) -> list[str]:
    if "undefined" in test:
        return [f"undefined: {test['undefined']}", "", ""]
    return [f"{test['t']:.2f}", str(test["df"]), p_value(test["p"])]


def interval_cells(test: dict[str, Any]) -> list[str]:
    mean, low, high = change(test)
    if "holm" in test:
        return [f"{mean:+.1f}% ({low:+.1f} to {high:+.1f})", str(test["n"]), p_value(test["holm"])]
    return [f"{mean:+.1f}%", str(test["n"]), f"undefined: {test['undefined']}"] if test else ["", "", ""]


def tables(tests: dict[str, Any], replies: list[dict[str, Any]]) -> dict[str, list[list[str]]]:
    """Rows of text by title."""
    shown = [key for key in COMPARISONS if tests[key]]
    across = [["Tag", *(cell for key in shown for cell in (COMPARISONS[key], "n", "Holm's p"))]]
    ranks = [["Tag", "stories", f"layers (numbered from 1) with p < {ALPHA}"]]
    for tag, layers in tests["wilcoxon"].items():
        across.append([tag, *(cell for key in shown for cell in interval_cells(tests[key].get(tag, {})))])
        found = [str(layer) for layer, test in enumerate(layers, start=1) if (test["p"] or 1) < ALPHA]
        reason = all(test["p"] is None for test in layers) and f"undefined: {layers[0]['undefined']}"
        ranks.append([tag, str(tests["stories"][tag]["n"]), reason or " ".join(found) or "none"])
    if len({tuple(row[1:]) for row in ranks[1:]}) == 1:
        ranks[1:] = [["all", *ranks[1][1:]]]
    keys = ["story", "condition", "prompt_tokens", "reply_tokens"]
    copies = [["Story", "condition", "prompt tokens", "reply tokens", "faithfulness"]]
    copies += [[*(str(reply[key]) for key in keys), f"{reply['faithfulness']:.2f}"] for reply in replies]

    def t_rows(by_name: dict[str, Any]) -> list[list[str]]:
        return [["Tag", "t", "df", "p"], *([name, *t_cells(test)] for name, test in by_name.items())]

    return ({"Replies": copies} if replies else {}) | {
        "Across layers (Table 2)": t_rows(tests["layers"]),
        "Across layers and heads (Table 3)": t_rows(tests["heads"]),
        "Wilcoxon's test in each layer, uncorrected (section 3.2)": ranks,
        "Across tags (A.5)": t_rows({"all": tests["overall"]}),
        "Across stories: the change in segmentation, with its 95% interval": across,
    }


def story_view(details: dict[str, Any]) -> dict[str, Any]:
    """Each word's change in attention. The first token, which soaks up most, is not among them."""
    change = np.array(details["by_word"]["segmentation"]) - np.array(details["by_word"]["control"])
    full = float(np.quantile(np.abs(change), 0.95)) or 1.0  # a few large changes would wash out the rest
    starts = [match.start() for match in re.finditer(r"\S+", details["text"])]
    cuts = {starts[word]: strength for word, strength in details["boundaries"]}
    return details | {"change": change, "full": full, "cuts": cuts}
