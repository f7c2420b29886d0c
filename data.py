"""Files of tokenised documents -> typed events, in the formats of RAMS, WikiEvents and OneIE.

`read` tells the whole story: each JSON record goes through from_rams or from_wikievents to a Document.

A span is (start, end) in word indices over the whole document. Its end is exclusive everywhere in this
project; the files of RAMS and of predictions have inclusive ends, which are converted at the door.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

type Span = tuple[int, int]
type Ontology = dict[str, dict[str, int]]  # event type -> role -> the most arguments that it was seen to take


class InputError(ValueError):
    """The user's to mend, and no bug: a command shows its message without a traceback."""


@dataclass(frozen=True)
class Argument:
    span: Span
    role: str
    score: float = 1.0
    text: str = ""  # only in events from plain text, whose spans count characters

    @property
    def start(self) -> int:
        return self.span[0]

    @property
    def end(self) -> int:
        return self.span[1]


@dataclass(frozen=True)
class Event:
    key: str
    type: str
    trigger: Span
    arguments: tuple[Argument, ...] = ()
    score: float = 1.0  # of the trigger
    sentence: str = ""  # only in events from plain text


@dataclass(frozen=True)
class Document:
    key: str
    format: str  # "rams", split into words by spaCy's rules, or "wikievents", split at every mark
    words: list[str]
    sentence: list[int]  # of each word
    events: list[Event]
    complete: bool = False  # every event is labelled, so every other word is known to be no trigger
    mentions: dict[str, Span] = field(default_factory=dict)
    source: str = ""  # the article, if this is only a passage of it

    def text(self, span: Span) -> str:
        return " ".join(self.words[span[0] : span[1]])


def read(path: str | Path) -> list[Document]:
    """The documents of a UTF-8 file of JSON lines, or of a JSON array."""
    return list(documents(Path(path).read_text("utf-8-sig"), str(path)))


def documents(text: str, name: str) -> Iterator[Document]:
    """One at a time. `name` is what an error calls the file."""
    seen: set[str] = set()

    def parse(record: dict[str, Any]) -> Document:
        wikievents = record.keys() & {"doc_id", "tokens", "event_mentions"} and "evt_triggers" not in record
        document = from_wikievents(record) if wikievents else from_rams(record)
        if document.key in seen:
            raise InputError(f"the document {document.key} is there twice")
        seen.add(document.key)
        return document

    return records(text, name, parse)


def records[T](text: str, name: str, parse: Callable[[Any], T], page: str = "data") -> Iterator[T]:
    """Parse each JSON object of a text. An error says which, and what is wrong with it."""
    end, line, counted = 0, 1, 0
    while start := re.compile(r"\S").search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: broken JSON ({error}). Mend or remove it.") from None
        for number, record in enumerate(value if isinstance(value, list) else [value], start=1):
            place = f"{name}, record {number}" if isinstance(value, list) else f"{name}, line {line}"
            try:
                yield parse(record)
            except KeyError as key:
                raise InputError(f"{place}: the field {key} is missing. See docs/{page}.md.") from None
            except TypeError, IndexError, AttributeError:
                cause = "a field has the wrong shape, or a number is in quotes"
                raise InputError(f"{place}: {cause}. See docs/{page}.md.") from None
            except ValueError as error:
                raise InputError(f"{place}: {error}. See docs/{page}.md.") from None


def from_rams(record: dict[str, Any]) -> Document:
    """RAMS (Ebner et al., 2020): one passage with one event."""
    key, sentences = name_of(record["doc_key"]), record["sentences"]
    words = [word for sentence in sentences for word in words_of(sentence)]
    if len(record["evt_triggers"]) != 1:
        raise InputError("the RAMS format has exactly one trigger in evt_triggers")
    start, last, types = record["evt_triggers"][0]
    links = record.get("gold_evt_links") or []
    arguments = tuple(Argument(span_of(a, b + 1, len(words)), role_of(role)) for _, (a, b), role in links)
    if not isinstance(types[0], list):
        raise InputError('a trigger is written [start, end, [["type", 1.0]]]')
    event = Event(key, name_of(types[0][0]), span_of(start, last + 1, len(words)), arguments)
    sentence = [i for i, tokens in enumerate(sentences) for _ in tokens]
    return Document(key, "rams", words, sentence, [event], source=str(record.get("source_url") or ""))


def from_wikievents(record: dict[str, Any]) -> Document:
    """WikiEvents (Li et al., 2021): a document with all its events, whose arguments point to mentions.

    OneIE and TextEE have the same layout for one window of a document, with no `sentences`.
    """
    source, words = name_of(record["doc_id"]), words_of(record["tokens"])
    key = name_of(record.get("wnd_id", record.get("sent_id", source)))
    sentences = record.get("sentences", [[words, ""]])
    if not all(len(pair) == 2 and isinstance(pair[0], list) for pair in sentences):
        raise InputError('each sentence is written [[its tokens], "its text"]')
    sentence = [i for i, (tokens, _) in enumerate(sentences) for _ in tokens]
    if len(sentence) != len(words):
        raise InputError(f"its sentences hold {len(sentence)} words and its tokens {len(words)}")

    def place(label: dict[str, Any]) -> Span:
        start, end = span_of(label["start"], label["end"], len(words))
        check_text(" ".join(words[start:end]), label.get("text"))
        return start, end

    mentions = {name_of(mention["id"]): place(mention) for mention in record.get("entity_mentions") or []}
    events = []
    for index, event in enumerate(record["event_mentions"]):
        arguments = []
        for argument in event.get("arguments") or []:
            if (mention := name_of(argument["entity_id"])) not in mentions:
                raise InputError(f"an argument points to {mention}, which is not in entity_mentions")
            check_text(" ".join(words[slice(*mentions[mention])]), argument.get("text"))
            arguments.append(Argument(mentions[mention], role_of(argument["role"])))
        kind, trigger = name_of(event["event_type"]), place(event["trigger"])
        events.append(Event(f"{key}-{index}", kind, trigger, tuple(arguments)))
    return Document(key, "wikievents", words, sentence, events, True, mentions, source)


def check_text(covered: str, stated: str | None) -> None:
    """A span that is a word off would train well, and score well, on the wrong words."""
    a, b = (re.sub(r"\W", "", unicodedata.normalize("NFKC", t or "")).casefold() for t in (covered, stated))
    if stated and a != b:
        raise InputError(f'a span covers "{covered}", but its text is given as "{stated}"')


def words_of(words: Any) -> list[str]:
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError("words must be given as a list of strings")
    "".join(words).encode()  # JSON can spell half of a surrogate pair, which is no text
    return [unicodedata.normalize("NFC", word).replace("\xa0", " ") for word in words]


def name_of(value: Any) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise InputError(f"{value!r:.40} is not a name")
    return words_of([str(value)])[0].strip()


def role_of(value: Any) -> str:
    return re.sub(r"(?i)^evt\d+arg\d+(?=.)", "", name_of(value))  # RAMS writes evt089arg01victim


def span_of(start: Any, end: Any, words: int) -> Span:
    if not (0 <= start < end <= words and start % 1 == end % 1 == 0):
        raise InputError(f"the span of words {start} to {end - 1} is empty or outside the {words} words")
    return int(start), int(end)


def infer_ontology(documents: Iterable[Document]) -> Ontology:
    """Names match in any letter case, and keep their first spelling."""
    ontology: Ontology = {}
    types: dict[str, str] = {}
    spelling: dict[str, str] = {}
    for event in (event for document in documents for event in document.events):
        roles = ontology.setdefault(types.setdefault(event.type.casefold(), event.type), {})
        counts = Counter(spelling.setdefault(a.role.casefold(), a.role) for a in event.arguments)
        roles.update({role: max(count, roles.get(role, 0)) for role, count in counts.items()})
    return ontology
