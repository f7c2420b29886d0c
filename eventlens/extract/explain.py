"""Looking inside the model for one event: its clue words, and its vectors for spans and roles."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data import Document, Event, Span
from eventlens import figures
from eventlens.extract.model import Model

Floats = NDArray[np.float32]


@dataclass
class Inside:
    """Axes: S candidate spans, W words that were read, R roles, D width."""

    words: range  # of the document
    spans: dict[Span, int]  # each candidate's row below
    clues: Floats | None  # [S, W] p^c of Eq. 3, summed over each word's tokens; None without STCP
    word_vectors: Floats  # [W, D] the mean of each word's rows of H
    span_vectors: Floats  # [S, D] s of Eq. 5
    role_vectors: dict[str, Floats]  # H^r; empty without RLIG


def look(model: Model, document: Document, event: Event) -> Inside | None:
    e = model.vocabulary.example(document, event)
    if e is None:
        return None
    out = model.read([e])
    hidden, spans = (x[0].float().cpu().numpy() for x in (out.hidden, out.spans))
    clues = None if out.clues is None else np.add.reduceat(out.clues[0].float().cpu().numpy(), e.starts, 1)
    return Inside(
        words=range(e.offset, e.offset + len(e.starts)),
        spans={e.span(s): s for s in range(len(e.first))},
        clues=clues,
        word_vectors=np.stack([hidden[a : b + 1].mean(0) for a, b in zip(e.starts, e.ends, strict=True)]),
        span_vectors=spans,
        role_vectors=dict(zip(e.roles, hidden[e.role_at[1:]], strict=False)),
    )


def text_of(document: Document, span: Span) -> str:
    return " ".join(document.words[slice(*span)])


def classes(word: int, **spans: list[Span]) -> str:
    """The names of the lists of spans that hold a word."""
    return " ".join(name for name, listed in spans.items() if any(a <= word < b for a, b in listed))


def clue_views(document: Document, event: Event, inside: Inside | None) -> list[dict[str, Any]]:
    """Fig. 5 for each of an event's arguments. The colour scale is set by words, not by punctuation."""
    if inside is None or inside.clues is None:
        return []
    views, words = [], [document.words[i] for i in inside.words]
    is_word = np.array([any(map(str.isalnum, word)) for word in words])
    for argument in event.arguments:
        weights = inside.clues[inside.spans[argument.span]]
        marks = [classes(i, trigger=[event.trigger], argument=[argument.span]) for i in inside.words]
        others = weights * is_word * [not mark for mark in marks]
        shades = np.minimum(weights / (others.max() or 1), 1)
        colours = [
            figures.colour(0.6 * x) if x > 0.05 and "trigger" not in m else ""
            for x, m in zip(shades, marks, strict=True)
        ]
        views.append(
            {
                "role": argument.role,
                "text": text_of(document, argument.span),
                "top": [words[i] for i in np.argsort(-others)[:5] if others[i] > 0],
                "words": list(zip(words, marks, colours, strict=True)),
            }
        )
    return views
