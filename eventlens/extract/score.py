"""Precision, recall and F1 of arguments, as the official scorers count them, and the files of predictions.

Every measure compares two multisets of arguments. They differ only in when two arguments are the same.
A gold argument that no system could have found is a miss like any other.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import data
from data import Argument, Document, Event, Span
from eventlens import files
from eventlens.extract.corpus import Split

Predictions = dict[str, tuple[Argument, ...]]  # by the event's key
Item = tuple[Document, Event, Argument]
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
    return {
        "precision": 100 * right / max(1, given.total()),
        "recall": 100 * right / max(1, expected.total()),
        "f1": 200 * right / max(1, expected.total() + given.total()),
        "gold": expected.total(),
    }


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


def score(split: Split, predictions: Predictions) -> dict[str, Any]:
    gold = [(d, e, a) for d, e in split.events for a in e.arguments]
    found = [(d, e, a) for d, e in split.events for a in predictions.get(e.key, ())]
    parents, clusters = split.parents, split.clusters

    def measure(
        same: Callable[[Document, Span], Hashable], role: bool, *sides: list[Item]
    ) -> dict[str, float]:
        return f1(
            *([(e.key, same(d, a.span), role and a.role.casefold()) for d, e, a in side] for side in sides)
        )

    def breakdown(group: Callable[[Document, Event, Argument], Any]) -> dict[str, dict[str, float]]:
        groups: dict[Any, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
        for side, items in enumerate((gold, found)):
            for item in items:
                groups[group(*item)][side].append(item)
        return {str(name): measure(ways["span"], True, *groups[name]) for name in sorted(groups)}

    ways: dict[str, Callable[[Document, Span], Hashable]] = {"span": lambda d, span: span}
    if parents is not None:
        ways["head"] = lambda d, span: head(span, parents[d.key])
    if clusters is not None:
        ways["coref"] = lambda d, span: clusters.get(d.key, {}).get(span, span)
    scores: dict[str, Any] = {name: measure(same, True, gold, found) for name, same in ways.items()}
    if split.documents[0].format == "wikievents":
        for name in list(ways)[1:]:
            scores[f"{name}_identification"] = measure(ways[name], False, gold, found)
    scores["by_role"] = breakdown(lambda d, e, a: a.role.casefold())
    scores["by_distance"] = breakdown(lambda d, e, a: d.sentence[a.span[0]] - d.sentence[e.trigger[0]])
    return scores


def score_events(
    gold: Iterable[tuple[Document, Event]], found: Iterable[tuple[Document, Event]]
) -> dict[str, Any]:
    """With no trigger given: a trigger needs its span and type, and an argument needs those as well."""
    sides = [[(trigger_key(d, e), e) for d, e in side] for side in (gold, found)]
    return {
        "trigger": f1(*([trigger for trigger, _ in side] for side in sides)),
        "from_text": f1(
            *([(t, a.span, a.role.casefold()) for t, e in side for a in e.arguments] for side in sides)
        ),
    }


def write_predictions(path: Path, events: Iterable[Event]) -> None:
    """The official scorer's format: one line for each event, with inclusive ends."""
    with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        for event in events:
            trigger = [event.trigger[0], event.trigger[1] - 1]
            arguments = [[a.span[0], a.span[1] - 1, a.role, round(a.score, 4)] for a in event.arguments]
            print(json.dumps({"doc_key": event.key, "predictions": [[trigger, *arguments]]}), file=file)


def predicted_keys(path: Path) -> set[str]:
    lines = files.read_lines(path, data.MAX_BYTES)
    return set(data.records(lines, str(path), lambda record: data.name_of(record["doc_key"])))


def read_predictions(path: Path, split: Split) -> Predictions:
    events = {event.key: (document, event) for document, event in split.events}
    predictions: Predictions = {}

    def parse(record: dict[str, Any]) -> tuple[str, tuple[Argument, ...]]:
        key = data.name_of(record["doc_key"])
        if key not in events:
            raise ValueError(f"{key} is not an event of this split; check --dataset, --split and --limit")
        if key in predictions:
            raise ValueError(f"{key} is predicted twice; keep one line for each event")
        document, event = events[key]
        arguments = []
        for trigger, *found in filter(None, record["predictions"]):
            if (trigger[0], trigger[1] + 1) != event.trigger:
                expected = [event.trigger[0], event.trigger[1] - 1]
                raise ValueError(f"the trigger of {key} is {expected}, with an inclusive end, not {trigger}")
            for argument in found:
                span = data.span_of(argument[0], argument[1] + 1, len(document.words))
                arguments.append(Argument(span, data.role_of(argument[2])))
        return key, tuple(arguments)

    for key, arguments in data.records(files.read_lines(path, data.MAX_BYTES), str(path), parse):
        predictions[key] = arguments
    return predictions


def rows(heading: str, scores: dict[str, dict[str, float]]) -> list[list[str]]:
    cells = [
        [name, *(f"{s[key]:.2f}" for key in ("precision", "recall", "f1")), str(s["gold"])]
        for name, s in scores.items()
    ]
    return [[heading, "precision", "recall", "F1", "gold"], *cells]


def table(splits: dict[str, dict[str, Any]]) -> list[list[str]]:
    named = {
        f"{split} {name}": s[key] for split, s in splits.items() for key, name in MEASURES.items() if key in s
    }
    return rows("Measure", named)
