"""Read tags from CoNLL-U, the format of Universal Dependencies, and find their words in the story.

A word is a line of ten tab-separated columns. Three matter here: ID, FORM (the word) and UPOS (its tag).
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .perceptron import TAGS
from .words import Span, Tagged

REMEDY = "Correct the file, or delete it and write it again with: python -m pos_tags.precompute conllu STORY"


class Row(NamedTuple):
    line: int
    form: str
    tag: str
    parts: int  # for a range such as "3-4", how many of the next rows it covers; otherwise 0


def read_conllu(conllu: str, text: str) -> list[Tagged]:
    tagged, end, line = [], 0, 1
    for line, form, tag, _ in _written_words(_rows(conllu)):
        try:
            start, end = locate(form, text, end)
        except ValueError as error:
            raise _mistake(line, str(error)) from None
        tagged.append((start, end, tag))
    if rest := text[end:].strip():
        raise _mistake(line, f"the words end here, but the story goes on with {rest[:30]!r}")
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


def _rows(conllu: str) -> Iterator[Row]:
    for line, content in enumerate(re.split(r"\r\n?|\n", conllu.removeprefix("\ufeff")), start=1):
        if not content.strip() or content.startswith("#"):
            continue
        columns = content.split("\t")
        identifier = re.fullmatch(r"(\d{1,9})(?:([-.])(\d{1,9}))?", columns[0])
        if len(columns) < 4 or identifier is None:
            raise _mistake(line, "expected a number, a word, a lemma and a tag, separated by tabs")
        first, separator, last = identifier.groups()
        form, tag = columns[1], columns[3]
        if separator == "." or not form.strip():  # an empty node or whitespace: no word of the story
            continue
        if separator == "-":
            if int(last) <= int(first):
                raise _mistake(line, f"the range {columns[0]} does not ascend")
            yield Row(line, form, tag, parts=int(last) - int(first) + 1)
        elif tag in TAGS:
            yield Row(line, form, tag, parts=0)
        else:
            raise _mistake(line, f"{tag!r} is not a Universal tag ({', '.join(sorted(TAGS))})")


def _written_words(rows: Iterator[Row]) -> Iterator[Row]:
    """Resolve each range into what stands in the text."""
    for row in rows:
        parts = list(islice(rows, row.parts))
        if len(parts) < row.parts or any(part.parts for part in parts):
            raise _mistake(row.line, f"the range {row.form!r} is not followed by its {row.parts} words")
        if not parts:
            yield row
        elif _letters("".join(part.form for part in parts)) == _letters(row.form):  # don't = do + n't
            yield from parts
        else:  # won't = will + not: the parts have no spans of their own
            yield row._replace(tag=parts[0].tag)


def _mistake(line: int, cause: str) -> ValueError:
    return ValueError(f"CoNLL-U line {line}: {cause}. {REMEDY}")
