"""The probe folder: arrays as the study's, <story>_<seg|noseg>/<TAG>_attention_all.npy, and tables."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from eventlens import InputError, console, files
from eventlens.probe.experiment import ALPHA, Array, Arrays, Result, paired

FORMAT = 2  # format 1 is the same without the stories' own wordings, the list of arrays and tests.csv
SUFFIX = "_attention_all.npy"
HALVES = {"noseg": "control", "seg": "segmentation"}  # the study's folder names, and ours
COMPARISONS = {"stories": "one pair of prompts", "wordings": "wordings that vary"}
COLUMNS = ["n", "segmentation", "control", "low", "high", "t", "df", "p", "holm"]


def save(folder: Path, result: Result) -> None:
    """Write a story aside and move it in. The "seg" folder comes last, so a story that has one is whole."""
    scratch, names = files.unused(folder / ".partial"), []
    for short, condition in HALVES.items():
        (scratch / short / ("own" if result.own else "")).mkdir(parents=True)
        for inner, arrays in [("", result.arrays), ("own/", result.own)]:
            for tag, array in arrays.get(condition, {}).items():
                names.append(name := f"{short}/{inner}{tag}{SUFFIX}")
                with files.replacing(scratch / name) as path:
                    np.save(path, array)
    files.write_json(scratch / "seg/story.json", {"format": FORMAT, "arrays": names, **result.details})
    if old := [path for short in HALVES if (path := folder / f"{result.story}_{short}").exists()]:
        kept = files.writable(files.unused(folder / "replaced" / result.story))
        for path in old:
            path.rename(kept / path.name)
        console.note(f"The earlier result for {result.story} is now in {kept}.")
    for short in HALVES:
        (scratch / short).rename(folder / f"{result.story}_{short}")
    scratch.rmdir()


def stories(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix("_seg") for path in folder.glob("*_seg"))


def details(folder: Path, story: str) -> dict[str, Any]:
    path = folder / f"{story}_seg" / "story.json"
    return files.read_stored(path, FORMAT) if path.is_file() else {}


def missing(folder: Path, story: str) -> list[Path]:
    paths = [folder / f"{story}_{name}" for name in [*HALVES, *details(folder, story).get("arrays", [])]]
    return [path for path in paths if not path.exists()]


def load(folder: Path, story: str) -> Result:
    def read(inner: str) -> Arrays:
        paths = {HALVES[half]: (folder / f"{story}_{half}").glob(f"{inner}[!.]*{SUFFIX}") for half in HALVES}
        return {name: {p.name.removesuffix(SUFFIX): read_array(p) for p in paths[name]} for name in paths}

    if lost := missing(folder, story):
        raise FileNotFoundError(f"{lost[0]} is missing. Copy the folder again, or probe its story again.")
    stored = details(folder, story)
    return Result(story, read(""), read("own/") if stored.get("wording") else {}, stored)


def read_array(path: Path) -> Array:
    try:
        array = np.array(np.load(path, mmap_mode="r", allow_pickle=False), dtype=np.float64)
    except ValueError, EOFError, TypeError:
        array = np.zeros(0)
    if array.ndim != 2 or not array.size or not np.isfinite(array).all():
        raise InputError(f"{path} is not a whole [layers, heads] array of finite numbers. Delete it.")
    return array


def load_all(folder: Path) -> list[Result]:
    """Every story of a folder, once, but for those with other settings than its last probe's."""
    names = stories(folder)
    if (folder / "results.json").is_file():
        last = files.read_stored(folder / "results.json", FORMAT).get("settings")
        if others := [story for story in names if details(folder, story).get("settings") != last]:
            console.note(f"Left out, having other settings than results.json: {', '.join(others)}.")
        names = [story for story in names if story not in others]
    unique: dict[str, Result] = {}
    for result in (load(folder, story) for story in names):
        numbers = sorted(array.tobytes().hex() for array in result.arrays["control"].values())
        if (twin := unique.setdefault(result.details.get("text") or str(numbers), result)) is not result:
            console.note(f"Left out {result.story}, which is the same story as {twin.story}.")
    results = list(unique.values())
    shapes = {array.shape for r in results for arrays in r.arrays.values() for array in arrays.values()}
    if not shapes:
        raise FileNotFoundError(f"{folder} holds no <story>_seg arrays. Name a folder that --probe wrote.")
    settings = [result.details.get("settings") for result in results]
    if len(shapes) > 1 or any(each != settings[0] for each in settings):
        raise InputError(f"{folder} mixes models or settings. Run its --probe command again, to the end.")
    return results


def check_ours(folder: Path) -> None:
    """Refuse to write over files that are not a probe's, or are of a newer format."""
    if not (folder / "results.json").is_file():
        files.writable(folder, "report.html", "tests.csv")
    elif files.read_stored(folder / "results.json", FORMAT)["format"] == 1:
        files.writable(folder, "tests.csv")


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

    pairs, shown = paired([result.arrays for result in results]), tables(tests, replies)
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
