"""The tasks of scprg.py that apply a finished run: to a data file, or to plain text."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from eventlens import console, files, pages
from eventlens.extract import explain, score
from eventlens.extract.corpus import read_documents
from eventlens.extract.model import Model
from eventlens.extract.text import Extractor, Reading, TriggerAbsent


def data_file(extractor: Extractor, path: Path, out: Path | None) -> tuple[dict[str, Any], str]:
    """Check the whole file, then read it again and predict. Only a chunk of its events is held at a time."""
    model = extractor.model
    types = Counter(event.type for document in read_documents(path) for event in document.events)
    unknown = {kind: n for kind, n in types.items() if kind.casefold() not in model.vocabulary.types}
    if not types:
        raise ValueError(f"{path} holds no events. To find them, give its text as a .txt file.")
    if len(unknown) == len(types):
        raise ValueError(
            f"This run knows none of the event types in {path}, such as {min(types)}. Use another run."
        )
    if unknown:
        console.note(
            f"{sum(unknown.values())} events get no arguments, being of unknown types: {', '.join(unknown)}."
        )
    fresh = files.numbered(Path("runs", f"{path.stem}-predictions"))
    folder = files.writable(out or next(each for each in fresh if not each.exists()))
    target, count = folder / "predictions.jsonl", types.total()
    if target.resolve() == path.resolve():
        raise ValueError(f"The predictions would overwrite {path}. Name another folder with --out.")
    events = ((document, event) for document in read_documents(path) for event in document.events)
    score.write_predictions(target, tqdm(model.predict(events), desc="Predicting", total=count, unit="event"))
    return {"predictions": str(target), "count": count}, f"Predictions for {count:,} events: {target}"


def plain_texts(
    extractor: Extractor, texts: dict[str, str], trigger: str | None, event: str | None, out: Path | None
) -> tuple[dict[str, Any], str]:
    """`texts` is by file name; the text of --text has the name ""."""
    if out:
        files.writable(out)
    readings: dict[str, Reading] = {}
    for name, text in tqdm(texts.items(), desc="Reading", unit="file", leave=False, delay=2):
        try:
            readings[name] = extractor.read(text, trigger, event)
        except TriggerAbsent as error:
            if len(texts) == 1:
                raise
            console.note(f"{name}: {error}")
    if not readings:
        raise ValueError("The trigger is in none of the files.")
    events = [asdict(e) | ({"file": name} if name else {}) for name, r in readings.items() for e in r.events]
    if out:
        files.write_text(out / "predictions.jsonl", "".join(json.dumps(event) + "\n" for event in events))
        views = [page_view(extractor.model, name, reading) for name, reading in readings.items()]
        pages.write(out / "events.html", "events.html", texts=views)
        console.note(f"Page: {out / 'events.html'}")
    shown = [f"{name}\n" * (len(texts) > 1) + describe(reading) for name, reading in readings.items()]
    return {"events": events}, "\n\n".join(shown)


def page_view(model: Model, name: str, reading: Reading) -> dict[str, Any]:
    """A text cut at its triggers, and its events with the clue words behind each argument."""
    document, events = reading.document, reading.events
    pieces: list[tuple[str, int | None]] = []  # text, and the event that it is the trigger of
    at = 0
    for index, trigger in enumerate(event.trigger for event in events):
        pieces.append((reading.text[at : trigger.start], None))
        pieces.append((reading.text[max(at, trigger.start) : trigger.end], index))
        at = trigger.end
    pieces.append((reading.text[at:], None))
    clues = [
        explain.clue_views(document, event, explain.look(model, document, event)) if event.arguments else []
        for event in document.events
    ]
    return {"name": name, "pieces": pieces, "events": list(zip(events, clues, strict=True))}


def describe(reading: Reading) -> str:
    lines = []
    for event in reading.events:
        trigger = event.trigger
        lines.append(f'{event.type}: "{" ".join(trigger.text.split())}" at {trigger.start}-{trigger.end}')
        lines += [f"  {a.role:<14} {' '.join(a.text.split())}  ({a.score:.2f})" for a in event.arguments]
        lines += ["  no arguments found"] * (not event.arguments)
    return "\n".join(lines) or "No events found."
