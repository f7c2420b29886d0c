"""A story's events as --segment gives them, and how they compare with readers'."""

import bisect
import csv
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from eventlens import InputError, files
from eventlens.probe.segment import Array, Gaps, standard
from eventlens.sentences import Clean, collapse

type Readers = list[set[int]]  # for each reader, the first word of each later event
AGREED = 0.25  # the share of readers that makes a boundary


class Segmented:
    """The model read the mended story. What is shown, and counted, is text.split() of the story as given."""

    def __init__(self, story: Clean, gaps: Gaps, least: float, readers: Readers | None) -> None:
        word_at = [word.start() for word in re.finditer(r"\S+", story.given)]
        as_given = {word: bisect.bisect_right(word_at, story.cut(word)) - 1 for word in gaps.words}
        self.gaps = replace(gaps, words=list(as_given.values()))
        self.boundaries = self.gaps.boundaries(least)
        self.sentences = pieces(story.given, list(map(story.cut, gaps.words)))
        self.events = pieces(story.given, list(map(story.cut, gaps.boundaries(least))))
        self.readers = readers or [{as_given[word] for word in story.paragraphs}]
        self.shares = shares(self.gaps.words, self.readers)
        self.curve = np.column_stack([self.gaps.words, gaps.strengths])  # [G, 2]

    def as_json(self) -> dict[str, Any]:
        gaps = [{"word": int(word), "strength": strength} for word, strength in self.curve]
        found = self.boundaries
        return {"boundaries": [*found], "strengths": [*found.values()], "events": self.events, "gaps": gaps}

    def rows(self) -> list[list[Any]]:
        each = zip(self.curve.tolist(), self.shares.tolist(), self.sentences[1:], strict=True)
        return [[int(word), z, int(word in self.boundaries), share, text] for (word, z), share, text in each]

    def picture(self, layer: int, head: int) -> tuple[Array, list[int]]:
        """One head from sentence to earlier sentence, and where the marked events begin."""
        weights = np.tril(self.gaps.opening[layer, head], -1)
        return weights, (1 + np.flatnonzero(self.shares[: len(weights) - 1] >= AGREED)).tolist()


def pieces(text: str, cuts: list[int]) -> list[str]:
    return [collapse(text[start:end]) for start, end in pairwise([0, *cuts, len(text)])]


def read_marks(path: Path, stories: dict[str, Clean]) -> dict[str, Readers]:
    """Rows for other stories are passed over."""
    lines = files.read_text(path).casefold().splitlines()
    top = next((index for index, line in enumerate(lines) if "reader" in line and "word" in line), 0)
    header, *rows = csv.reader(lines[top:], delimiter=max(",;\t|", key=lines[top].count))
    if not {"story", "reader", "word"} <= set(header := [cell.strip() for cell in header]):
        raise InputError(f"{path} needs the columns story, reader and word. See docs/probe.md.")
    sizes = {name.casefold(): len(story.given.split()) for name, story in stories.items()}
    marks: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for number, row in enumerate(rows, start=top + 2):
        cells = defaultdict(str, zip(header, map(str.strip, row), strict=False))
        story, word = cells["story"].removesuffix(".txt"), re.sub(r"[.,]0{1,2}$", "", cells["word"])
        if story in sizes and cells["reader"] and word.isdecimal() and int(word) < sizes[story]:
            marks[story][cells["reader"]] |= {int(word)} - {0}
        elif story in sizes or (word and not story):
            raise InputError(f"{path}, line {number}: give a story, a reader and the index of a word.")
    if unmarked := [name for name in stories if not marks[name.casefold()]]:
        raise InputError(f"{path} has no marks for {', '.join(unmarked)}. Use each file's name, less .txt.")
    return {name: list(marks[name.casefold()].values()) for name in stories}


def shares(words: list[int], readers: Readers) -> Array:
    return np.array([sum(word in reader for reader in readers) / len(readers) for word in words])


def correlation(a: Array, b: Array) -> Any:
    """Pearson's r along the last axis; 0 if either side never varies."""
    return (standard(a) * standard(b)).mean(-1)


def f1(found: set[int], readers: Readers) -> float:
    votes = Counter(word for reader in readers for word in reader)
    agreed = {word for word, count in votes.items() if count >= AGREED * len(readers)}
    return 2 * len(found & agreed) / max(1, len(found) + len(agreed))


def agreement(stories: list[Segmented]) -> dict[str, Any]:
    """Means over the stories. A reader is compared with the other readers, and chance marks every gap."""
    model = [[correlation(s.gaps.strengths, s.shares), f1(set(s.boundaries), s.readers)] for s in stories]
    chance, people = np.mean([f1(set(s.gaps.words), s.readers) for s in stories]), []
    for words, readers in ((s.gaps.words, s.readers) for s in stories if len(s.readers) > 1):
        pairs = [(one, [other for other in readers if other is not one]) for one in readers]
        r = [correlation(shares(words, [one]), shares(words, others)) for one, others in pairs]
        people.append([np.mean(r), np.mean([f1(*pair) for pair in pairs])])
    ours, theirs = np.mean(model, 0), np.mean(people, 0) if people else [None, None]
    reader = {"r": theirs[0], "f1": theirs[1]}
    return {"r": ours[0], "f1": ours[1], "reader": reader, "chance": {"f1": chance}}


def publish(stories: dict[str, Segmented], marked: bool, folder: Path | None) -> tuple[dict[str, Any], str]:
    """The JSON and the text for the terminal; with a folder, also gaps.csv and report.html."""
    each = {name: story.as_json() for name, story in stories.items()}
    result: dict[str, Any] = {"stories": each} if len(each) > 1 else dict(*each.values())
    values: dict[str, Any] = {"stories": stories, "marked": marked, "found": None}
    if usable := [story for story in stories.values() if len(set(story.shares)) > 1]:
        found, heads = agreement(usable), np.mean([correlation(s.gaps.drops, s.shares) for s in usable], 0)
        result |= {"agreement" if marked else "paragraphs": found, "heads": heads.tolist()}
        values["inside"] = sum(len(reader - set(s.gaps.words)) for s in usable for reader in s.readers)
        values |= {"found": found, "usable": usable, "heads": heads}
        values["best"] = np.unravel_index(heads.argmax(), heads.shape)
    if folder:
        header = ["story", "word", "strength", "boundary", "readers" if marked else "paragraph", "sentence"]
        rows = [[name, *row] for name, story in stories.items() for row in story.rows()]
        files.write_csv(folder / "gaps.csv", [header, *rows])
        files.write_page(folder / "report.html", "segment.html", **values, agreed=AGREED)
    return result, files.render("segment.txt", **values).strip()
