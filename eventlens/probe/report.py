"""A probe's results.json and report.html, with the study's figures."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from eventlens import console, figures, files, pages
from eventlens.probe import analysis, summary
from eventlens.probe.results import FORMAT, Result

UNITS = {"received": "attention per token", "output": "output norm per token"}


def publish(results: list[Result], folder: Path) -> tuple[dict[str, Any], str]:
    """Run the tests and write both files. Gives the JSON and the text for the terminal."""
    tests = analysis.run_tests(results)
    replies = [
        {k: v for k, v in r.items() if k != "text"}
        for result in results
        for r in result.details.get("replies", [])
    ]
    record = {
        "format": FORMAT,
        "settings": results[0].details.get("settings"),
        "stories": [result.story for result in results],
        "tag_sources": {result.story: result.details["tag_source"] for result in results if result.details},
        "replies": replies,
        "tests": tests,
    }
    files.write_json(folder / "results.json", record)
    pairs = analysis.paired(results)
    unit = UNITS[results[0].details.get("settings", {}).get("measure", "received")]
    means = {
        "segmentation": [a.mean() for a, _ in pairs.values()],
        "control": [b.mean() for _, b in pairs.values()],
    }
    pages.write(
        folder / "report.html",
        "probe.html",
        method=summary.method(results),
        conclusion=summary.conclusion(tests, len(results)),
        overview=figures.bars(
            "Attention by part of speech (Fig. 30)", list(pairs), means, "part of speech", unit
        ),
        tables=summary.tables(tests, replies),
        tags={tag: tag_figures(tag, a.mean(0), b.mean(0), unit) for tag, (a, b) in pairs.items()},
        stories=[story_view(result) for result in results if result.details],
    )
    console.note(f"Report: {folder / 'report.html'}")
    return record | {"folder": str(folder)}, summary.text(results, tests, replies)


def tag_figures(tag: str, a: analysis.Array, b: analysis.Array, unit: str) -> list[figures.Figure]:
    """Fig. 2-29 for one tag, from both conditions' [layers, heads]."""
    layers, heads = ([str(index + 1) for index in range(size)] for size in a.shape)
    shared = max(a.max(), b.max())
    panels = [("segmentation", a, shared), ("control", b, shared), ("difference", a - b, None)]
    maps = [
        figures.heat_map(f"{tag}: {name}", x, layers, heads, "layer", "head", unit, top)
        for name, x, top in panels
    ]
    by_layer = {"segmentation": a.mean(1).tolist(), "control": b.mean(1).tolist()}
    return [*maps, figures.bars(f"{tag}: mean of each layer", layers, by_layer, "layer", unit)]


def story_view(result: Result) -> dict[str, Any]:
    """Each word with its change in attention. The first token, which soaks up most, is not among them."""
    text, words, by_word = (result.details[key] for key in ("text", "words", "by_word"))
    change = np.array(by_word["segmentation"]) - np.array(by_word["control"])
    full = float(np.quantile(np.abs(change), 0.95)) or 1.0  # a few large changes would wash out the rest
    starts = [match.start() for match in re.finditer(r"\S+", text)]
    boundaries = {starts[word]: strength for word, strength in result.details["boundaries"]}
    pieces = [
        {
            "text": text[start:end],
            "space": text[end : end + 1] == " ",
            "tag": tag,
            "change": amount,
            "colour": figures.colour(0.6 * np.clip(amount / full, -1, 1)),
            "boundary": boundaries.get(start),
        }
        for (start, end, tag), amount in zip(words, change, strict=True)
    ]
    generated = result.details["replies"] if result.details["settings"]["reply"] == "generate" else []
    return {"name": result.story, "pieces": pieces, "full": full, "generated": generated}
