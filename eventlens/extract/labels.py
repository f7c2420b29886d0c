"""Labels as people have them -> Documents: data.py's formats, doccano's export, and brat's files."""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import data
from data import Argument, Document, Event, Span
from eventlens import InputError, console, files
from eventlens.extract.text import split

MAX_BYTES = 2**29  # of one file; the largest official one has about a fortieth of this
SUFFIXES = (".jsonl", ".jsonlines", ".json")
NOT_READ = {  # the fields that give a format away
    "DyGIE++'s format": {"doc_key", "events"},
    "a Label Studio export": {"data", "annotations"},
    "a Label Studio export in JSON-MIN": {"annotator", "annotation_id"},
    "a doccano export without relations": {"text", "label"},
}


def read_documents(path: Path) -> Iterator[Document]:
    if path.is_dir():
        return map(from_brat, files.text_files([path]))
    return parse(files.read_text(path, MAX_BYTES), str(path))


def parse(text: str, name: str) -> Iterator[Document]:
    fields = next(data.records(text, name, lambda record: set(record.keys())), set[str]())
    if fields & {"evt_triggers", "event_mentions"}:
        return data.documents(text, name)
    if {"text", "entities"} <= fields:
        return from_doccano(text, name)
    for format, telltale in NOT_READ.items():
        if telltale <= fields:
            raise InputError(f"{name} is {format}, which is not read. See docs/data.md for what is.")
    return data.documents(text, name)  # which names the field that is missing


def from_offsets(key: str, text: str, events: list[Event]) -> Document:
    """Events in characters -> a document in words. A label that cuts a word takes all of it."""
    reading = split(text, "wikievents")
    starts, ends = [start for start, _ in reading.offsets], [end for _, end in reading.offsets]

    def words(span: Span) -> Span:
        first, last = bisect.bisect_right(ends, span[0]), bisect.bisect_left(starts, span[1])
        if not 0 <= span[0] < span[1] <= len(text) or first >= last:
            raise InputError(f"the label from {span[0]} to {span[1]} covers no word of its text")
        return first, last

    placed = []
    for index, event in enumerate(events):
        arguments = tuple(replace(argument, span=words(argument.span)) for argument in event.arguments)
        placed.append(Event(f"{key}-{index}", event.type, words(event.trigger), arguments))
    return replace(reading.document, key=key, events=placed, complete=True)


def from_doccano(text: str, name: str) -> Iterator[Document]:
    """A relation points from a trigger to an argument. Any label that one starts from is an event type."""

    def ends(record: dict[str, Any]) -> list[tuple[str, bool, bool]]:
        starts, stops = ({relation[end] for relation in record["relations"]} for end in ("from_id", "to_id"))
        if not starts | stops <= {entity["id"] for entity in record["entities"]}:
            raise InputError("a relation points to a span that is not in entities")
        return [(data.name_of(e["label"]), e["id"] in starts, e["id"] in stops) for e in record["entities"]]

    labelled, seen = [span for each in data.records(text, name, ends) for span in each], set[str]()
    types, targets = (Counter(span[0] for span in labelled if span[end]) for end in (1, 2))
    backwards = types.total() > 1.5 * targets.total() and len(types) < len(targets)
    if odd := [kind for kind in types if backwards or targets[kind] > 3 * types[kind]]:
        raise InputError(f"{name}: relations from {odd[0]} seem to point at the triggers. Turn them round.")
    idle = ", ".join(sorted({label for label, _, _ in labelled} - {*types, *targets})) or "none"
    console.note(f"{name} has the event types {', '.join(types)}. Labels in no relation, left out: {idle}.")

    def convert(record: dict[str, Any]) -> Document:
        spans, events = {e["id"]: (e["start_offset"], e["end_offset"]) for e in record["entities"]}, []
        for entity in record["entities"]:
            if (kind := data.name_of(entity["label"])) in types:
                leaving = [r for r in record["relations"] if r["from_id"] == entity["id"]]
                arguments = tuple(Argument(spans[r["to_id"]], data.name_of(r["type"])) for r in leaving)
                events.append(Event("", kind, spans[entity["id"]], arguments))
        if (key := data.name_of(record.get("id", len(seen)))) in seen:
            raise InputError(f"the document {key} is there twice")
        seen.add(key)
        return from_offsets(key, record["text"], events)

    return data.records(text, name, convert)


def from_brat(path: Path) -> Document:
    """The T lines of NAME.ann are spans of NAME.txt, and its E lines are events."""
    text, labels = files.read_text(path), path.with_suffix(".ann")
    content = files.read_text(labels) if not labels.is_file() or labels.read_bytes().strip() else ""
    marked = re.findall(r"(?m)^(T\w+)\s+\S+ (\d+)((?: \d+;\d+)*) (\d+)(?:\t(.*))?", content)
    happened = re.findall(r"(?m)^(E\w+)\s+(\S+):(\S+)(.*)", content)
    spans = {name: (int(start), int(end)) for name, start, _, end, _ in marked}
    stated = {spans[name]: said for name, _, gaps, _, said in marked if said and not gaps}
    forms = [mark + text.replace("\n", end) for mark in ("", "\ufeff") for end in ("\n", "\r\n")]
    text = next((form for form in forms if all(form[a:b] == said for (a, b), said in stated.items())), text)
    try:
        for (start, end), said in stated.items():
            data.check_text(text[start:end], said)
        spans |= {name: spans[trigger] for name, _, trigger, _ in happened}  # an event can be an argument
        events = []
        for _, kind, trigger, rest in happened:
            links = re.findall(r"(\S+):(\S+)", rest)  # after Role, a second filler is written Role2
            role = {k: bare if (bare := k.rstrip("0123456789")) in dict(links) else k for k, _ in links}
            arguments = tuple(Argument(spans[target], data.name_of(role[key])) for key, target in links)
            events.append(Event("", data.name_of(kind), spans[trigger], arguments))
        return from_offsets(path.stem, text, events)
    except KeyError as name:
        raise InputError(f"{labels}: an event points to {name}, which is not in the file.") from None
    except (InputError, data.InputError) as error:
        raise InputError(f"{labels}: {error}. Was the text edited after it was labelled?") from None
