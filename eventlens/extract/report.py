"""The report.html of a run: scores, documents, and the paper's Figures 2 and 4 to 8."""

from collections import Counter
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from data import Document, Event
from eventlens import figures, pages
from eventlens.extract import explain, score
from eventlens.extract.corpus import Split
from eventlens.extract.explain import Inside, text_of
from eventlens.extract.model import Model
from eventlens.extract.tsne import tsne
from eventlens.figures import Figure

Seen = tuple[Document, Event, Event, Inside]  # with the gold event and the predicted one
SHOWN, LOOKED_AT = 12, 60  # events


def write(
    path: Path, model: Model, metrics: dict[str, Any], name: str, split: Split, found: list[Event]
) -> None:
    """`found` holds the predictions for the events of `split`, whose scores are metrics[name]."""
    pairs = list(zip(split.events, found, strict=True))
    spaced = np.unique(np.linspace(0, len(pairs) - 1, LOOKED_AT).astype(int))
    seen = [
        (d, gold, e, inside)
        for (d, gold), e in (pairs[i] for i in spaced)
        if (inside := explain.look(model, d, e))
    ]
    roles = dict(sorted(metrics[name]["by_role"].items(), key=lambda item: -item[1]["gold"]))
    distances = metrics[name]["by_distance"]
    sections = [
        ("Spans and their context (Fig. 4)", "Each candidate span pools different words.", span_map(seen)),
        (
            "Role similarity (Fig. 6)",
            "The role markers' vectors, after they have read one event.",
            similarity(seen),
        ),
        (
            "Arguments with and without role guidance (Fig. 7)",
            "Gold arguments of the commonest roles: the mean of their words, and the fused vector of Eq. 5.",
            argument_maps(seen),
        ),
        (
            "Role co-occurrence (Fig. 2, 8)",
            "How many events have both roles among their gold arguments.",
            together(split),
        ),
    ]
    pages.write(
        path,
        "run.html",
        name=metrics["dataset"],
        about=about(metrics),
        split=name,
        scores=score.table({split: metrics[split] for split in ("dev", "test") if split in metrics}),
        curves=curves(metrics["history"]),
        breakdown=[
            score_bars("The commonest roles", dict(list(roles.items())[:20]), "role"),
            score_bars("By distance", distances, "sentences from the trigger"),
        ],
        tables={
            "By role": score.rows("Role", roles),
            "By sentence distance": score.rows("Distance", distances),
        },
        events=[event_view(*each) for each in seen[:: max(1, len(seen) // SHOWN)][:SHOWN]],
        sections=sections,
    )


def about(metrics: dict[str, Any]) -> str:
    recipe = metrics["recipe"]
    without = f", without {' and '.join(recipe['without']).upper()}" if recipe["without"] else ""
    return (
        f"{recipe['model']}{without}, trained on {metrics['train_events']:,} events "
        f"for {recipe['epochs']} epochs. Epoch {metrics['best_epoch']} was the best on dev."
    ) + " The sample data is model-written and model-labelled." * (metrics["dataset"] == "sample")


def curves(history: list[dict[str, float]]) -> list[Figure]:
    def series(**names: str) -> dict[str, Any]:
        return {
            name: np.array([[h["epoch"], h[key]] for h in history])
            for name, key in names.items()
            if key in history[0]
        }

    return [
        figures.points("Training loss (Eq. 11)", series(loss="loss"), "epoch", "loss per event", joined=True),
        figures.points(
            "Dev F1", series(arguments="dev_f1", triggers="dev_trigger_f1"), "epoch", "F1", joined=True
        ),
    ]


def score_bars(title: str, scores: dict[str, dict[str, float]], label: str) -> Figure:
    series = {key: [s[key] for s in scores.values()] for key in ("precision", "recall", "f1")}
    return figures.bars(title, list(scores), series, label, "Span score, percent")


def event_view(document: Document, gold: Event, found: Event, inside: Inside) -> dict[str, Any]:
    spans = {"gold": [a.span for a in gold.arguments], "found": [a.span for a in found.arguments]}

    def fillers(event: Event, role: str) -> str:
        texts = [text_of(document, a.span) for a in event.arguments if a.role.casefold() == role]
        return "; ".join(texts) or "-"

    roles = sorted({a.role.casefold() for a in gold.arguments + found.arguments})
    return {
        "key": gold.key,
        "type": gold.type,
        "words": [
            (document.words[i], explain.classes(i, trigger=[gold.trigger], **spans), "") for i in inside.words
        ],
        "roles": [
            ["Role", "gold", "predicted"],
            *([role, fillers(gold, role), fillers(found, role)] for role in roles),
        ],
        "clues": explain.clue_views(document, found, inside),
    }


def span_map(seen: list[Seen]) -> list[Figure]:
    for document, event, _, inside in seen:
        near = [i for i in inside.words if abs(i - event.trigger[0]) <= 32]
        spans = [span for span in inside.spans if near[0] <= span[0] and span[1] <= near[-1] + 1]
        if inside.clues is not None and spans:
            chosen = [spans[i] for i in sorted(np.random.default_rng(0).permutation(len(spans))[:30])]
            weights = inside.clues[[inside.spans[span] for span in chosen]]
            weights = weights[:, [i - inside.words[0] for i in near]]
            rows, columns = [text_of(document, span) for span in chosen], [document.words[i] for i in near]
            title = f"{event.type}: {text_of(document, event.trigger)}"
            return [
                figures.heat_map(title, weights, rows, columns, "candidate span", "context", "STCP weight")
            ]
    return []


def similarity(seen: list[Seen]) -> list[Figure]:
    by_type = {
        event.type: inside.role_vectors for _, event, _, inside in seen if len(inside.role_vectors) > 1
    }
    drawn = []
    for kind in sorted(by_type, key=lambda kind: -len(by_type[kind]))[:2]:
        roles, vectors = list(by_type[kind]), np.stack(list(by_type[kind].values()))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        drawn.append(
            figures.heat_map(kind, vectors @ vectors.T, roles, roles, "role", "role", "cosine similarity")
        )
    return drawn


def argument_maps(seen: list[Seen]) -> list[Figure]:
    items = [(a, inside) for _, gold, _, inside in seen for a in gold.arguments if a.span in inside.spans]
    common = [role for role, _ in Counter(a.role.casefold() for a, _ in items).most_common(4)]
    items = [(a, inside) for a, inside in items if a.role.casefold() in common and inside.role_vectors]
    if len(items) < 4:
        return []
    roles = np.array([a.role.casefold() for a, _ in items])
    views = {
        "Without role guidance": [i.word_vectors[np.arange(*a.span) - i.words[0]].mean(0) for a, i in items],
        "With role guidance": [i.span_vectors[i.spans[a.span]] for a, i in items],
    }
    maps = {title: tsne(np.stack(vectors)) for title, vectors in views.items()}
    return [
        figures.points(t, {role: y[roles == role] for role in common}, "t-SNE 1", "t-SNE 2")
        for t, y in maps.items()
    ]


def together(split: Split) -> list[Figure]:
    events = [sorted({a.role.casefold() for a in event.arguments}) for _, event in split.events]
    pairs = Counter(pair for roles in events for pair in permutations(roles, 2))
    ranked = [role for role, _ in Counter(role for roles in events for role in roles).most_common(100)]
    drawn = []
    for size in sorted({min(15, len(ranked)), len(ranked)} - {0}):
        roles = ranked[:size]
        counts = np.array([[pairs[a, b] for b in roles] for a in roles])
        drawn.append(
            figures.heat_map(f"The {size} commonest roles", counts, roles, roles, "role", "role", "events")
        )
    return drawn
