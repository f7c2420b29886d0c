"""SCPRG's pages: a run's report.html, with the paper's Fig. 2 and 4 to 8, and events.html."""

import json
from collections import Counter
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from data import Document, Event, Span
from eventlens import figures, files
from eventlens.extract import score
from eventlens.extract.corpus import Split
from eventlens.extract.text import Reading
from eventlens.figures import Figure
from scprg import Model

LOOKED_AT = 60  # events, at most
COLUMNS = "file,event,type,trigger,trigger score,role,argument,score,start,end,sentence"


class Inside:
    """What the model computes for one event. Axes: S candidate spans, W words that were read, D width."""

    def __init__(self, model: Model, document: Document, event: Event) -> None:
        e = model.vocabulary.example(document, event)
        assert e is not None
        out, self.document, self.event = model.read([e]), document, event
        hidden, self.span_vectors = (x[0].float().cpu().numpy() for x in (out.hidden, out.spans))  # Eq. 1, 5
        self.words = range(e.offset, e.offset + len(e.starts))
        self.spans = {e.span(s): s for s in range(len(e.first))}  # each candidate's row
        self.word_vectors = np.stack([hidden[e.starts[w] : end + 1].mean(0) for w, end in enumerate(e.ends)])
        markers = e.role_at[1:] if model.scprg.config.rlig else []  # Fig. 6 and 7 are of RLIG
        self.role_vectors = dict(zip(e.roles, hidden[markers], strict=False))
        self.clues = None  # [S, W] p^c of Eq. 3, summed over each word's tokens
        if out.clues is not None:
            self.clues = np.add.reduceat(out.clues[0].float().cpu().numpy(), e.starts, 1)

    def marks(self, **spans: list[Span]) -> list[str]:
        """For each word, the names of the lists of spans that hold it."""
        spans["trigger"] = [self.event.trigger]
        return [" ".join(key for key in spans if any(a <= i < b for a, b in spans[key])) for i in self.words]

    def shading(self, span: Span) -> tuple[list[float], list[str]]:
        """Fig. 5 for one argument: each word's shade, on a scale that other words set, and the top five."""
        assert self.clues is not None
        words, weights = [self.document.words[i] for i in self.words], self.clues[self.spans[span]]
        marks = self.marks(argument=[span])
        others = weights * [any(map(str.isalnum, w)) and not m for w, m in zip(words, marks, strict=True)]
        shades = np.minimum(weights / (others.max() or 1), 1) * ["trigger" not in mark for mark in marks]
        return shades.tolist(), [words[i] for i in np.argsort(-others)[:5] if others[i] > 0]


def write_events(folder: Path, model: Model, readings: dict[str, Reading], events: list[Any]) -> None:
    """The files of --out for plain text. events.csv has a row for each argument, or event with none."""
    rows: list[list[Any]] = [COLUMNS.split(",")]
    fields = ["role", "text", "score", "start", "end"]
    for number, e in enumerate(events, start=1):
        shared = [e.get("file", ""), number, e["type"], e["trigger"]["text"], e["score"]]
        rows += [[*shared, *map(a.get, fields), e["sentence"]] for a in e["arguments"] or [{}]]
    files.write_text(folder / "predictions.jsonl", "".join(json.dumps(event) + "\n" for event in events))
    files.write_csv(folder / "events.csv", rows)
    look = partial(Inside, model)
    files.write_page(folder / "events.html", "events.html", rows=rows, readings=readings, look=look)


def write(path: Path, model: Model, metrics: dict[str, Any], split: Split, found: list[Event]) -> None:
    """`found` holds the predictions for the events of `split`, the last one in the metrics."""
    known = [(d, e) for d, e in split.events if e.type.casefold() in model.vocabulary.types]
    seen = [Inside(model, *pair) for pair in known[:: 1 + len(known) // LOOKED_AT]]
    history = metrics["history"]
    curves = {key: np.array([[entry["epoch"], entry[key]] for entry in history]) for key in history[0]}
    drawn = {4: span_map(seen), 6: similarity(seen), 7: argument_maps(seen), 8: together(split)}
    values = {"found": {event.key: event for event in found}, "curves": curves, "drawn": drawn, "seen": seen}
    files.write_page(path, "run.html", **metrics, **values, metrics=metrics, score=score)


def span_map(seen: list[Inside]) -> list[Figure]:
    for inside in seen:
        near = [i for i in inside.words if abs(i - inside.event.trigger[0]) <= 32]
        spans = [span for span in inside.spans if near[0] <= span[0] and span[1] <= near[-1] + 1]
        if inside.clues is not None and (spans := spans[:: 1 + len(spans) // 20]):
            weights = inside.clues[np.ix_([inside.spans[s] for s in spans], np.array(near) - inside.words[0])]
            rows, columns = list(map(inside.document.text, spans)), [inside.document.words[i] for i in near]
            maps = {"STCP weights": weights, "The same, less the mean of the rows": weights - weights.mean(0)}
            return [figures.heat_map(t, x, rows, columns, "span", "context", "p") for t, x in maps.items()]
    return []


def similarity(seen: list[Inside]) -> list[Figure]:
    by_type, drawn = {i.event.type: i.role_vectors for i in seen if len(i.role_vectors) > 1}, []
    for kind in sorted(by_type, key=lambda kind: -len(by_type[kind]))[:2]:
        roles, vectors = list(by_type[kind]), np.stack(list(by_type[kind].values()))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        drawn.append(figures.heat_map(kind, vectors @ vectors.T, roles, roles, "role", "role", "cosine"))
    return drawn


def argument_maps(seen: list[Inside]) -> list[Figure]:
    items = [(a, i) for i in seen for a in i.event.arguments if a.span in i.spans and i.role_vectors]
    common = [role for role, _ in Counter(a.role.casefold() for a, _ in items).most_common(4)]
    if len(items := [(a, i) for a, i in items if a.role.casefold() in common]) < 4:
        return []
    roles, drawn = np.array([a.role.casefold() for a, _ in items]), []
    plain = [i.word_vectors[np.arange(*a.span) - i.words[0]].mean(0) for a, i in items]
    for title, vectors in [("Without", plain), ("With", [i.span_vectors[i.spans[a.span]] for a, i in items])]:
        y = figures.tsne(np.stack(vectors))
        series = {role: y[roles == role] for role in common}
        drawn.append(figures.points(f"{title} role guidance", series, "t-SNE 1", "t-SNE 2"))
    return drawn


def together(split: Split) -> list[Figure]:
    events = [sorted({a.role.casefold() for a in event.arguments}) for _, event in split.events]
    pairs = Counter(pair for roles in events for pair in permutations(roles, 2))
    ranked = [role for role, _ in Counter(role for roles in events for role in roles).most_common(100)]
    drawn = []
    for size in sorted({min(15, len(ranked)), len(ranked)} - {0}):
        roles = ranked[:size]
        counts = np.array([[pairs[a, b] for b in roles] for a in roles])
        drawn.append(figures.heat_map(f"{size} commonest", counts, roles, roles, "role", "role", "events"))
    return drawn
