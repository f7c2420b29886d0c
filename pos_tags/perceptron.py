"""Tag words from left to right with an averaged perceptron (Collins, 2002).

A word is described by a list of features, such as "it ends in -ly" or "the tag before it is DET". Each
feature votes for and against tags with integer weights, and the tag with the most votes wins.
"""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import TypedDict

from .words import Tagged, split

TAGS = (
    *("ADJ", "ADV", "INTJ", "NOUN", "PROPN", "VERB"),  # open classes
    *("ADP", "AUX", "CCONJ", "DET", "NUM", "PART", "PRON", "SCONJ"),  # closed classes
    *("PUNCT", "SYM", "X"),
)
EPOCHS = 3
PASSAGE_WORDS = 200  # training shuffles passages, so that no one book has the last word
RESOLUTION = 2  # an average weight is kept in units of 1 / RESOLUTION
SMALLEST_WEIGHT = 4  # in those units; dropping the smaller ones is what makes the table compact

type Document = list[tuple[str, str]]  # (word, tag)


class Table(TypedDict):
    certain: dict[str, str]  # a common word that nearly always has one tag -> that tag
    usual: dict[str, str]  # a word in lower case -> its usual tags, commonest first, as in "VERB/NOUN"
    weights: dict[str, dict[str, int]]  # feature -> tag -> vote


def tag_text(text: str, table: Table) -> list[Tagged]:
    spans = split(text)
    words = [unicodedata.normalize("NFC", text[start:end]) for start, end in spans]
    return [(start, end, tag) for (start, end), (tag, _) in zip(spans, _predict(words, table), strict=True)]


def _predict(words: list[str], table: Table) -> Iterator[tuple[str, list[str]]]:
    """Each word's tag and its features. Lazy, so that training can correct the table between words."""
    padded = ["", "", *words, "", ""]
    tags = ["", ""]
    for index, word in enumerate(words):
        if word in table["certain"]:
            tag, features = table["certain"][word], []
        else:
            features = _features(padded[index : index + 5], tags[-2], tags[-1], table["usual"])
            votes = dict.fromkeys(TAGS, 0)
            for feature in features:
                for candidate, weight in table["weights"].get(feature, {}).items():
                    votes[candidate] += weight
            tag = max(votes, key=votes.__getitem__)
        tags.append(tag)
        yield tag, features


def _features(window: list[str], tag_before2: str, tag_before: str, usual: dict[str, str]) -> list[str]:
    """Describe the middle one of five words. Those after it have no tag yet, so their usual tags stand in."""
    before2, before, word, after, after2 = (word.lower() for word in window)
    own, ahead, ahead2 = (usual.get(known, "?") for known in (word, after, after2))
    shape_before, shape, shape_after = (_shape(word) for word in window[1:4])
    return [
        # The word. Its beginning, ending and shape are all there is to go on when it is unknown.
        f"w {word}",
        f"u {own} {shape}",
        f"b {word[:2]}",
        f"e2 {word[-2:]}",
        f"e3 {word[-3:]}",
        f"e4 {word[-4:]}",
        # Its neighbours.
        f"w-2 {before2}",
        f"w-1 {before}",
        f"w+1 {after}",
        f"w+2 {after2}",
        f"t-2,t-1 {tag_before2} {tag_before}",
        f"u+1,u+2 {ahead} {ahead2}",
        f"t-1,u+1 {tag_before} {ahead}",
        f"shapes {shape_before} {shape} {shape_after}",
        # Both together, which a sum of separate votes cannot express.
        f"w-1,w {before} {word}",
        f"w,w+1 {word} {after}",
        f"t-1,w {tag_before} {word}",
        f"w,u+1 {word} {ahead}",
        f"t-1,u {tag_before} {own}",
        f"u,u+1 {own} {ahead}",
    ]


def _shape(word: str) -> str:
    """McCoy -> XxXx, 3.14 -> d.d"""
    kinds = ("X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    return "".join(kind for kind, _ in groupby(kinds))


def train(documents: list[Document]) -> Table:
    """After each mistake, move the word's features towards the right tag and away from the wrong one."""
    table = _count_words(documents)
    passages = [d[at : at + PASSAGE_WORDS] for d in documents for at in range(0, len(d), PASSAGE_WORDS)]
    # The mean of the weights over all steps generalises better than the last ones. A change made at step s
    # is missing from the first s steps, so mean = last - sum(s * change) / steps.
    missing: Counter[tuple[str, str]] = Counter()
    shuffler, step = random.Random(0), 0
    for _ in range(EPOCHS):
        shuffler.shuffle(passages)
        for passage in passages:
            guesses = _predict([word for word, _ in passage], table)
            for (_, right), (guess, features) in zip(passage, guesses, strict=True):
                step += 1
                if guess == right:
                    continue
                for feature in features:
                    votes = table["weights"].setdefault(feature, {})
                    for tag, change in ((right, 1), (guess, -1)):
                        votes[tag] = votes.get(tag, 0) + change
                        missing[feature, tag] += step * change

    last, table["weights"] = table["weights"], {}
    for (feature, tag), total in missing.items():
        weight = round(RESOLUTION * (last[feature][tag] - total / step))
        if abs(weight) >= SMALLEST_WEIGHT:
            table["weights"].setdefault(feature, {})[tag] = weight
    return table


def _count_words(documents: list[Document]) -> Table:
    """A table with its two word lists filled in and no weights."""
    as_written: defaultdict[str, Counter[str]] = defaultdict(Counter)
    lowered: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for document in documents:
        for word, tag in document:
            as_written[word][tag] += 1
            lowered[word.lower()][tag] += 1
    table = Table(certain={}, usual={}, weights={})
    for word, counts in as_written.items():
        [(tag, count)] = counts.most_common(1)
        if count >= 20 and count >= 0.995 * counts.total():
            table["certain"][word] = tag
    for word, counts in lowered.items():
        if counts.total() >= 3:  # rarer words stay unknown, and so teach the weights about unknown words
            common = [tag for tag, count in counts.most_common(2) if count >= 0.05 * counts.total()]
            table["usual"][word] = "/".join(common)
    return table
