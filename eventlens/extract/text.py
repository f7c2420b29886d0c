"""From plain text to events, in the text's own character offsets. docs/text.md shows how to call it."""

import bisect
import difflib
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

import data
import pos_tags
from eventlens import files, hardware, sentences
from eventlens.extract import store

INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff]")
# WikiEvents splits at every mark: "U.S." is four words. Accents and soft hyphens stay inside theirs.
WORD = re.compile(r"\w[\w\u0300-\u036f\u00ad]*|[^\w\s\u00ad]")
# Text between spaces, or up to a sentence's end that lost its space, as in text copied from a page.
CHUNK = re.compile(r"\S+?(?:(?<=[a-z]{2}[.!?])(?=[A-Z][a-z])|(?!\S))")


@dataclass(frozen=True)
class Trigger:
    text: str
    start: int
    end: int  # exclusive


@dataclass(frozen=True)
class Argument:
    role: str
    text: str
    start: int
    end: int
    score: float  # between 0 and 1


@dataclass(frozen=True)
class Event:
    type: str
    trigger: Trigger
    arguments: list[Argument]


class TriggerAbsent(ValueError):
    """The trigger that was given is not in the text."""


@dataclass
class Reading:
    """A text, split as the training data was, and its events in word indices."""

    text: str
    offsets: list[data.Span]  # of each word, in characters
    document: data.Document

    def quote(self, span: data.Span) -> tuple[str, int, int]:
        start, end = self.offsets[span[0]][0], self.offsets[span[1] - 1][1]
        return self.text[start:end], start, end

    @property
    def events(self) -> list[Event]:
        return [
            Event(
                event.type,
                Trigger(*self.quote(event.trigger)),
                [Argument(a.role, *self.quote(a.span), round(a.score, 4)) for a in event.arguments],
            )
            for event in self.document.events
        ]


def split(text: str, format: str) -> Reading:
    if len(text) > files.MAX_TEXT_BYTES:
        raise ValueError(f"The text is over the limit of {files.MAX_TEXT_BYTES:,} characters. Split it.")
    plain = INVISIBLE.sub(" ", text)  # of the same length, so the offsets hold for the text
    if format == "rams":
        # spaCy's way, which would keep the hyphen of a wrapped "passer-by" in its first half.
        hyphens = [(match.start(), match.start() + 1) for match in sentences.WRAPPED_HYPHEN.finditer(plain)]
        spaced = sentences.WRAPPED_HYPHEN.sub(lambda match: " " * len(match[0]), plain)
        offsets = sorted(pos_tags.split(spaced) + hyphens)
    else:
        offsets = [match.span() for match in WORD.finditer(plain)]
    offsets = [(start, end) for start, end in offsets if plain[start:end].strip("\u00ad")]
    words = data.words_of([plain[start:end].replace("\u00ad", "") for start, end in offsets])
    chunks = list(CHUNK.finditer(plain))
    starts = sentences.starts([unicodedata.normalize("NFC", chunk[0]) for chunk in chunks])
    breaks = [chunks[index].start() for index in starts]
    sentence = [bisect.bisect_right(breaks, start) for start, _ in offsets]
    return Reading(text, offsets, data.Document("text", format, words, sentence, []))


class Extractor:
    def __init__(self, run: str | Path, device: str | None = None, dtype: str | None = None) -> None:
        self.model = store.load(Path(run), *hardware.choose(device, dtype))

    def __call__(self, text: str, trigger: str | None = None, event: str | None = None) -> list[Event]:
        """The text's events. With `trigger`, one wherever it stands; with `event`, of that type."""
        return self.read(text, trigger, event).events

    def read(self, text: str, trigger: str | None = None, event: str | None = None) -> Reading:
        model, kind = self.model, None if event is None else self.event_type(event)
        if model.paper and None in (trigger, event):
            raise ValueError("--preset paper learns no triggers or types. Give --trigger and --event.")
        reading = split(text, model.vocabulary.layout.format)
        document = reading.document
        if trigger is not None:
            spans = occurrences(document.words, split(trigger, document.format).document.words)
            kinds = [kind] * len(spans) if kind else model.type_triggers(document, spans)
            events = [data.Event(document.key, *each) for each in zip(kinds, spans, strict=True)]
        elif "trigger" in model.thresholds:
            found = model.find_triggers([document], model.thresholds["trigger"])
            events = [each for _, each, _ in found if kind in (None, each.type)]
        else:
            raise ValueError(
                "This run cannot find triggers: its training data did not label every event of a document. "
                "Give the trigger with --trigger, or train on wikievents or sample."
            )
        events = list(model.predict((document, each) for each in events))
        return replace(reading, document=replace(document, events=events))

    def event_type(self, name: str) -> str:
        types, wanted = self.model.vocabulary.types, unicodedata.normalize("NFC", name).strip().casefold()
        if wanted not in types:
            nearest = [key for key in types if wanted in key]
            nearest += difflib.get_close_matches(wanted, types, 5, cutoff=0)
            names = ", ".join(types[key] for key in list(dict.fromkeys(nearest))[:5])
            raise ValueError(f"This run has no event type {name}. The nearest are: {names}.")
        return types[wanted]


def occurrences(words: list[str], trigger: list[str]) -> list[data.Span]:
    """Where the trigger stands as whole words, in any letter case."""
    folded, wanted = ([word.casefold().replace("’", "'") for word in side] for side in (words, trigger))
    n = len(wanted)
    spans = [(i, i + n) for i in range(len(words)) if wanted and folded[i : i + n] == wanted]
    if not spans:
        nearest = difflib.get_close_matches(" ".join(wanted), set(folded), 3)
        hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
        raise TriggerAbsent(f'The trigger "{" ".join(trigger)}" is not in the text, as whole words.{hint}')
    return spans
