"""Labels as people have them -> Documents: data.py's formats, doccano's export, and brat's files."""

import bisect
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import data
from data import Argument, Document, Event, Span
from eventlens import InputError, files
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

    def ends(record: dict[str, Any]) -> list[tuple[str, str, str]]:
        label = {entity["id"]: data.name_of(entity["label"]) for entity in record["entities"]}
        if any(r[end] not in label for r in record["relations"] for end in ("from_id", "to_id")):
            raise InputError("a relation points to a span that is not in entities")
        return [(label[r["from_id"]], r["from_id"], r["to_id"]) for r in record["relations"]]

    links = list(data.records(text, name, ends))
    sources, targets = (sum(len({link[end] for link in each}) for each in links) for end in (1, 2))
    if sources > 1.5 * targets:
        raise InputError(f"{name}: the relations seem to point at the triggers. Draw them from each trigger.")
    types, seen = {kind for each in links for kind, _, _ in each}, set[str]()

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
    if any(text[start:end] != said for (start, end), said in stated.items()) and b"\r\n" in path.read_bytes():
        text = text.replace("\n", "\r\n")  # brat counts both characters
    try:
        for (start, end), said in stated.items():
            data.check_text(text[start:end], said)
        spans |= {name: spans[trigger] for name, _, trigger, _ in happened}  # an event can be an argument
        events = []
        for _, kind, trigger, rest in happened:
            links = re.findall(r"(\S+?)\d*:(\S+)", rest)  # a role's second filler is written Role2
            arguments = tuple(Argument(spans[target], data.name_of(role)) for role, target in links)
            events.append(Event("", data.name_of(kind), spans[trigger], arguments))
        return from_offsets(path.stem, text, events)
    except KeyError as name:
        raise InputError(f"{labels}: an event points to {name}, which is not in the file.") from None
    except (InputError, data.InputError) as error:
        raise InputError(f"{labels}: {error}. Was the text edited after it was labelled?") from None
