"""Words, part-of-speech tags and dependency parents as spaCy gives them, with the standard library alone.

    words.py        splits text into words
    perceptron.py   tags any words from a table of weights, and learns that table
    conllu.py       reads tags that a user supplies
    shipped.py      opens what spaCy computed in advance, in tables/
    precompute.py   the script that runs spaCy; nothing here imports it

This file chooses among the three sources of tags.
"""

from .conllu import locate, read_conllu
from .perceptron import TAGS, tag_text
from .shipped import document_key, load_table, parents
from .words import Tagged, split

__all__ = ["TAGS", "document_key", "parents", "split", "tag", "tag_with_source"]


def tag(text: str) -> list[Tagged]:
    """(start, end, Universal tag) for each word, in character offsets with `end` exclusive."""
    return tag_with_source(text)[0]


def tag_with_source(text: str, conllu: str | None = None) -> tuple[list[Tagged], str]:
    """The tags, and where they came from. `conllu` is the content of a CoNLL-U file for this text."""
    if conllu is not None:
        return read_conllu(conllu, text), "CoNLL-U file"
    story = load_table("stories").get(document_key(text.split()))
    if story is None:
        return tag_text(text, load_table("tagger")), "lookup table"
    # The story may be wrapped in any way, so the table holds its words and not their offsets.
    tagged, end = [], 0
    for word, word_tag in story:
        start, end = locate(word, text, end)
        tagged.append((start, end, word_tag))
    return tagged, "precomputed spaCy tags"
