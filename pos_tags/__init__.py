"""Words, part-of-speech tags and dependency parents as spaCy gives them, with the standard library alone.

    words.py        splits text into words
    perceptron.py   tags any words from a table of weights, and learns that table
    precompute.py   the script that runs spaCy; nothing here imports it

This file looks them up: in what spaCy computed in advance (tables/), or in a user's CoNLL-U file.
"""

import gzip
import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from .perceptron import TAGS, tag_text
from .words import Span, Tagged, split

__all__ = ["TAGS", "document_key", "load_table", "parents", "split", "tag", "tag_with_source"]
TABLES = Path(__file__).parent / "tables"


def tag(text: str) -> list[Tagged]:
    """(start, end, Universal tag) for each word, in character offsets with `end` exclusive."""
    return tag_with_source(text)[0]


def tag_with_source(text: str, conllu: str | None = None, name: str = "CoNLL-U") -> tuple[list[Tagged], str]:
    """The tags, and where they came from. `conllu` is the content of a CoNLL-U file for this text."""
    if conllu is not None:
        return read_conllu(conllu, text, name), "CoNLL-U file"
    story = load_table("stories").get(document_key(text.split()))
    if story is None:
        return tag_text(text, load_table("tagger")), "lookup table"
    # The story may be wrapped in any way, so the table holds its words and not their offsets.
    tagged, end = [], 0
    for word, word_tag in story:
        start, end = locate(word, text, end)
        tagged.append((start, end, word_tag))
    return tagged, "precomputed spaCy tags"


@cache
def load_table(name: str) -> Any:
    return json.loads(gzip.decompress((TABLES / f"{name}.json.gz").read_bytes()))


def document_key(words: Sequence[str]) -> str:
    """A short hash that names a document by its words, however their accents are encoded."""
    content = json.dumps([unicodedata.normalize("NFC", word).replace("\xa0", " ") for word in words])
    return hashlib.sha256(content.encode("ascii")).hexdigest()[:16]


@cache
def parents() -> dict[str, list[int]]:
    """document_key -> for each word, the index of its dependency parent. A root points to itself."""
    # The file holds the step from each word to its parent: small numbers, which compress well.
    table = load_table("parents")
    return {key: [index + step for index, step in enumerate(steps)] for key, steps in table.items()}


# CoNLL-U: a word is a line of ten columns. Three matter here: ID, FORM (the word) and UPOS (its tag).

REMEDY = "Correct the file, or delete it and write it again with: python -m pos_tags.precompute conllu STORY"


class InputError(ValueError):
    """The user's to mend, and no bug."""


def read_conllu(conllu: str, text: str, name: str) -> list[Tagged]:
    lines = enumerate(re.split(r"\r\n?|\n", conllu.removeprefix("\ufeff")), start=1)
    rows = [(line, row.split("\t")) for line, row in lines if row.strip() and not re.match(r"#|\d+\.", row)]
    tagged, end, line, covered = [], 0, 1, 0
    try:
        for index, (line, columns) in enumerate(rows):  # noqa: B007 - the error below names the line
            if len(columns) < 4 or not (numbers := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", columns[0])):
                raise ValueError("give a number, a word, a lemma and a tag, with tabs between")
            form, tag = columns[1], columns[3]
            if numbers[2]:  # a range, such as 3-4, is one written word, and the next rows are its parts
                count = int(numbers[2]) - int(numbers[1]) + 1
                parts = [part for _, part in rows[index + 1 : index + 1 + count] if len(part) >= 4]
                if count < 2 or len(parts) < count:
                    raise ValueError(f"the range {columns[0]} does not ascend, or lacks its {count} words")
                if _letters("".join(part[1] for part in parts)) == _letters(form):  # don't = do + n't
                    continue
                tag, covered = parts[0][3], index + 1 + count  # won't = will + not: the parts have no spans
            elif index < covered or not form.strip():
                continue
            if tag not in TAGS:
                raise ValueError(f"{tag!r} is not a Universal tag ({', '.join(sorted(TAGS))})")
            start, end = locate(form, text, end)
            tagged.append((start, end, tag))
        if rest := text[end:].strip():
            raise ValueError(f"the words end here, but the story goes on with {rest[:30]!r}")
    except ValueError as error:
        raise InputError(f"{name}, line {line}: {error}. {REMEDY}") from None
    return tagged


def locate(word: str, text: str, start: int) -> Span:
    """The span of the word that must come next from `start`, however spaces and accents are written."""
    while start < len(text) and text[start].isspace():
        start += 1
    wanted, end, length = _letters(word), start, 0
    while length < len(wanted) and end < len(text):
        length += len(_letters(text[end]))
        end += 1
    if _letters(text[start:end]) != wanted:
        found = f"continues with {text[start : start + 30]!r}" if start < len(text) else "has ended"
        raise ValueError(f"the next word is {word!r}, but the story {found}")
    return start, end


def _letters(text: str) -> str:
    return unicodedata.normalize("NFD", "".join(text.split()))
