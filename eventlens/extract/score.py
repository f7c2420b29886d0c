"""Precision, recall and F1 of arguments, as the official scorers count them, and the files of predictions.

Every measure compares two multisets of arguments. They differ only in when two arguments are the same.
A gold argument that no system could have found is a miss like any other.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import data
from data import Argument, Document, Event, Span
from eventlens import InputError, files
from eventlens.extract.corpus import Split
from eventlens.extract.labels import MAX_BYTES

type Predictions = dict[str, tuple[Argument, ...]]  # by the event's key
type Item = tuple[Document, Event, Argument]
type Same = Callable[[Document, Span], Hashable]  # what two spans must have in common
MEASURES = {
    "span": "Span",
    "head": "Head",
    "coref": "Coref",
    "head_identification": "Head identification",
    "coref_identification": "Coref identification",
    "trigger": "Trigger and type",
    "from_text": "Span, from found triggers",
}


def f1(gold: Iterable[Hashable], found: Iterable[Hashable]) -> dict[str, float]:
    expected, given = Counter(gold), Counter(found)
    right = (expected & given).total()
    precision, recall = 100 * right / max(1, given.total()), 100 * right / max(1, expected.total())
    both = 200 * right / max(1, expected.total() + given.total())
    return {"precision": precision, "recall": recall, "f1": both, "gold": expected.total()}


def trigger_key(document: Document, event: Event) -> Hashable:
    return document.key, event.trigger, event.type.casefold()


def argument_key(event: Event, argument: Argument) -> Hashable:
    return event.key, argument.span, argument.role.casefold()


def head(span: Span, parents: list[int]) -> int:
    """Start at the first word, and climb while the parent is inside the span."""
    word = span[0]
    for _ in range(*span):
        if span[0] <= parents[word] < span[1]:
            word = parents[word]
    return word


def items(split: Split, predictions: Predictions | None = None) -> list[Item]:
    """The predicted arguments, or else the gold ones."""
    if predictions is None:
        return [(d, e, a) for d, e in split.events for a in e.arguments]
    return [(d, e, a) for d, e in split.events for a in predictions.get(e.key, ())]


def keys(side: list[Item], same: Same = lambda document, span: span, role: bool = True) -> list[Hashable]:
    return [(e.key, same(d, a.span), a.role.casefold() if role else None) for d, e, a in side]


def grouped(gold: list[Item], found: list[Item], group: Callable[..., Any]) -> dict[str, dict[str, float]]:
    groups: dict[Any, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
    for side, listed in enumerate((gold, found)):
        for item in listed:
            groups[group(*item)][side].append(item)
    return {str(name): f1(keys(groups[name][0]), keys(groups[name][1])) for name in sorted(groups)}


def distance(document: Document, event: Event, argument: Argument) -> int:
    return document.sentence[argument.start] - document.sentence[event.trigger[0]]


def score(split: Split, predictions: Predictions) -> dict[str, Any]:
    gold, found, parents, clusters = items(split), items(split, predictions), split.parents, split.clusters
    ways: dict[str, Same] = {"span": lambda d, span: span}
    if parents is not None:
        ways["head"] = lambda d, span: head(span, parents[d.key])
    if clusters is not None:
        ways["coref"] = lambda d, span: clusters.get(d.key, {}).get(span, span)
    scores: dict[str, Any] = {name: f1(keys(gold, same), keys(found, same)) for name, same in ways.items()}
    if split.documents[0].format == "wikievents":
        for name, same in list(ways.items())[1:]:
            scores[f"{name}_identification"] = f1(keys(gold, same, role=False), keys(found, same, role=False))
    scores["by_role"] = grouped(gold, found, lambda d, e, a: a.role.casefold())
    scores["by_distance"] = grouped(gold, found, distance)
    return scores


def difference(split: Split, ours: Predictions, other: Predictions, across: bool = False) -> dict[str, float]:
    """Span F1 less the other's, with a 95% interval from a paired bootstrap over documents.

    With `across`, only arguments outside their trigger's sentence count.
    """
    row = {name: i for i, name in enumerate(dict.fromkeys(d.source or d.key for d in split.documents))}

    def counted(predictions: Predictions | None) -> Counter[tuple[int, Hashable]]:
        kept = [item for item in items(split, predictions) if not across or distance(*item)]
        return Counter((row[d.source or d.key], argument_key(e, a)) for d, e, a in kept)

    counts = np.zeros((len(row), 2, 2))  # [document, system, F1's numerator and denominator]
    for system, found in enumerate(map(counted, (ours, other))):
        for part, arguments in enumerate([counted(None) & found, counted(None) + found]):
            counts[:, system, part] = np.bincount([i for i, _ in arguments.elements()], minlength=len(row))
    random = np.random.default_rng(0)
    draws = [counts[random.integers(len(row), size=len(row))].sum(0) for _ in range(2000)]
    totals = np.array([counts.sum(0), *draws])
    scores = 200 * totals[..., 0] / totals[..., 1].clip(1)
    observed, *drawn = scores[:, 0] - scores[:, 1]
    return {"f1": observed, "low": np.quantile(drawn, 0.025), "high": np.quantile(drawn, 0.975)}


def score_events(gold: list[Document], found: list[Document]) -> dict[str, Any]:
    """With no trigger given: a trigger needs its span and type, and an argument needs those as well."""

    def keys_of(side: list[Document]) -> tuple[list[Hashable], list[Hashable]]:
        events = [(trigger_key(d, e), e.arguments) for d in side for e in d.events]
        return [k for k, _ in events], [(k, a.span, a.role.casefold()) for k, of in events for a in of]

    triggers, arguments = map(f1, keys_of(gold), keys_of(found), strict=True)
    return {"trigger": triggers, "from_text": arguments}


def write_predictions(path: Path, events: Iterable[Event]) -> None:
    """The official scorer's format: one line for each event, with inclusive ends."""
    with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        for event in events:
            trigger = [event.trigger[0], event.trigger[1] - 1]
            arguments = [[a.span[0], a.span[1] - 1, a.role, round(a.score, 4)] for a in event.arguments]
            print(json.dumps({"doc_key": event.key, "predictions": [[trigger, *arguments]]}), file=file)


def read_predictions(path: Path, split: Split) -> Predictions:
    events = {event.key: (document, event) for document, event in split.events}
    predictions: Predictions = {}

    def parse(record: dict[str, Any]) -> None:
        key = data.name_of(record["doc_key"])
        if key not in events:
            raise InputError(f"{key} is not an event of this split; check --dataset, --split and --limit")
        if key in predictions:
            raise InputError(f"{key} is predicted twice; keep one line for each event")
        document, event = events[key]
        arguments = []
        for trigger, *found in filter(None, record["predictions"]):
            if (trigger[0], trigger[1] + 1) != event.trigger:
                expected = [event.trigger[0], event.trigger[1] - 1]
                raise InputError(f"the trigger of {key} is {expected}, with an inclusive end, not {trigger}")
            for argument in found:
                span = data.span_of(argument[0], argument[1] + 1, len(document.words))
                arguments.append(Argument(span, data.role_of(argument[2])))
        predictions[key] = tuple(arguments)

    list(data.records(files.read_text(path, MAX_BYTES), str(path), parse))
    return predictions


def rows(heading: str, scores: dict[str, dict[str, float]]) -> list[list[str]]:
    lines = [[heading, "precision", "recall", "F1", "gold"]]
    for name, s in scores.items():
        lines.append([name, f"{s['precision']:.2f}", f"{s['recall']:.2f}", f"{s['f1']:.2f}", str(s["gold"])])
    return lines


def table(metrics: dict[str, Any]) -> list[list[str]]:
    named = [(split, key) for split in ("dev", "test") for key in MEASURES if key in metrics.get(split, {})]
    return rows("Measure", {f"{split} {MEASURES[key]}": metrics[split][key] for split, key in named})
