"""From plain text to events, in the text's own character offsets. docs/text.md shows how to call it."""

import bisect
import difflib
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pos_tags
from data import Argument, Document, Event, Span, words_of
from eventlens import InputError, Unreadable, files, sentences
lazy from eventlens import hardware  # so that labels are read and scored without torch
lazy from eventlens.extract import store

WORD = re.compile(r"\w[\w\u0300-\u036f]*|[^\w\s]")  # WikiEvents splits at every mark: "U.S." is four words
WHOLE = re.compile(r"\b([^\W\d]\.){2,}|\b\d+([.,:]\d+)+|\b[A-Z]['’][A-Z]\w+")  # but these are quoted whole
STRAIGHT = str.maketrans("‘’“”", "''\"\"")


class Quote(NamedTuple):
    """A span in characters, with its text."""

    start: int
    end: int
    text: str


@dataclass
class Reading:
    """A text, split as the training data was, and its events in word indices."""

    text: str
    offsets: list[Span]  # of each word, in characters
    document: Document

    def quote(self, span: Span) -> Quote:
        start, end = self.offsets[span[0]][0], self.offsets[span[1] - 1][1]
        return Quote(start, end, self.text[start:end])

    @property
    def events(self) -> list[Event]:
        """The same events in characters, with their texts."""
        events, sentence = [], self.document.sentence
        for event in self.document.events:
            arguments = {}  # by quote, since "U" and "N" are one "U.N."
            for a in event.arguments:
                start, end, text = self.quote(a.span)
                arguments[start, end, a.role] = Argument((start, end), a.role, round(a.score, 4), text)
            number = sentence[event.trigger[0]]
            around = self.quote((bisect.bisect_left(sentence, number), bisect.bisect_right(sentence, number)))
            trigger: Any = self.quote(event.trigger)
            found = tuple(argument for argument in arguments.values() if argument.text)
            score, quoted = round(event.score, 4), " ".join(around.text.split())
            events.append(Event(event.key, event.type, trigger, found, score, quoted))
        return events


def as_json(event: Event) -> dict[str, Any]:
    fields = "role", "text", "start", "end", "score"
    return {
        "type": event.type,
        "trigger": dict(zip(Quote._fields, event.trigger, strict=True)),
        "score": event.score,
        "sentence": event.sentence,
        "arguments": [{name: getattr(argument, name) for name in fields} for argument in event.arguments],
    }


def split(text: str, format: str) -> Reading:
    """Into words and sentences: the same for labelled text in training as for any text at prediction."""
    if len(text) > files.MAX_TEXT_BYTES:
        raise InputError(f"The text is over the limit of {files.MAX_TEXT_BYTES:,} characters. Split it.")
    clean = sentences.Clean(text)
    spans = pos_tags.split(clean.text) if format == "rams" else [w.span() for w in WORD.finditer(clean.text)]
    whole = {at: name.span() for name in WHOLE.finditer(clean.text) for at in range(*name.span())}
    offsets = [clean.source(whole.get(a, (a, b))[0], max(b, whole.get(a, (a, b))[1])) for a, b in spans]
    breaks = [clean.word_at[word] for word in clean.starts]
    sentence = [bisect.bisect_right(breaks, start) for start, _ in spans]
    words = words_of([clean.text[start:end].translate(STRAIGHT) for start, end in spans])
    return Reading(text, offsets, Document("text", format, words, sentence, []))


class Extractor:
    def __init__(self, run: str | Path, device: str | None = None, dtype: str | None = None) -> None:
        self.run = store.load(Path(run), *hardware.choose(device, dtype))
        self.model = self.run.model

    def __call__(self, text: str, trigger: str | None = None, event: str | None = None) -> list[Event]:
        """The text's events. With `trigger`, one wherever it stands; with `event`, of that type."""
        return self.read(text, trigger, event).events

    def read(self, text: str, trigger: str | None = None, event: str | None = None) -> Reading:
        model, head, kind = self.model, self.run.triggers, None if event is None else self.event_type(event)
        reading = split(text, model.vocabulary.layout.format)
        document = reading.document
        sentences.check_readable(text)
        spans = [] if trigger is None else occurrences(document, trigger)
        if spans and len(model.vocabulary.types) == 1:
            [kind] = model.vocabulary.ontology
        if spans and kind:
            events = [Event(document.key, kind, span) for span in spans]
        elif spans and head:
            events = list(head.name(model, document, spans))
        elif head and head.threshold is not None:
            events = [each for each in head.find(model, [document])[0].events if kind in (None, each.type)]
        else:
            why = "That takes data with every event labelled, such as wikievents, and not --preset paper"
            raise InputError(f"This run did not learn triggers or types. {why}. Give --trigger and --event.")
        found = list(model.predict([replace(document, events=events)]))
        return replace(reading, document=replace(document, events=found))

    def event_type(self, name: str) -> str:
        types, wanted = self.model.vocabulary.types, unicodedata.normalize("NFC", name).strip().casefold()
        if wanted not in types:
            nearest = [key for key in types if wanted in key]
            nearest += difflib.get_close_matches(wanted, types, 5, cutoff=0)
            names = ", ".join(types[key] for key in list(dict.fromkeys(nearest))[:5])
            raise InputError(f"This run has no event type {name}. The nearest are: {names}.")
        return types[wanted]


def occurrences(document: Document, trigger: str) -> list[Span]:
    """Where the trigger stands as whole words, in any letter case."""
    words, sought = document.words, split(trigger, document.format).document.words
    folded, wanted = ([word.casefold() for word in side] for side in (words, sought))
    n = len(wanted)
    spans = [(i, i + n) for i in range(len(words)) if wanted and folded[i : i + n] == wanted]
    if not spans:
        nearest = difflib.get_close_matches(" ".join(wanted), set(folded), 3)
        hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
        raise Unreadable(f'The trigger "{trigger}" is not in the text, as whole words.{hint}')
    return spans
