"""RAMS (Ebner et al., 2020) and WikiEvents (Li et al., 2021): their files -> typed events.

Read in order: the types, the two formats (from_rams, from_wikievents), the ontology, and then where the
files come from (find, unpack, download). Readers take decoded lines and the name to give in an error.

A span is (start, end) in word indices over the whole document. Its end is exclusive everywhere in this
project; the files of RAMS and of predictions have inclusive ends, which are converted at the door.
"""

import hashlib
import http.client
import json
import os
import re
import tarfile
import tempfile
import unicodedata
import urllib.request
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from tqdm import tqdm

Span = tuple[int, int]
Ontology = dict[str, dict[str, int]]  # event type -> role -> the most arguments that it takes
Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Argument:
    span: Span
    role: str
    score: float = 1.0


@dataclass(frozen=True)
class Event:
    key: str
    type: str
    trigger: Span
    arguments: tuple[Argument, ...] = ()


@dataclass(frozen=True)
class Document:
    key: str
    format: str  # "rams" or "wikievents"
    words: list[str]
    sentence: list[int]  # of each word
    events: list[Event]
    complete: bool = False  # every event is labelled, so every other word is known to be no trigger
    mentions: dict[str, Span] = field(default_factory=dict)


# Reading


def records(lines: Iterable[str], name: str, parse: Callable[[Any], Parsed]) -> Iterator[Parsed]:
    """Parse each record of JSON lines or of a JSON array. An error says which record, and what is wrong."""
    for place, record in json_values(iter(lines), name):
        try:
            if not isinstance(record, dict):
                raise ValueError("it is not a JSON object")
            yield parse(record)
        except KeyError as key:
            raise ValueError(f"{name}, {place}: the field {key} is missing. See docs/data.md.") from None
        except (TypeError, IndexError, AttributeError):
            cause = "a field has the wrong shape, or a number is in quotes"
            raise ValueError(f"{name}, {place}: {cause}. See docs/data.md.") from None
        except ValueError as error:
            raise ValueError(f"{name}, {place}: {error}. See docs/data.md.") from None


def json_values(lines: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        text = line.strip()
        if text.startswith("[") or text == "{":  # an array, or indented objects: values span lines
            text = (line + "".join(lines)).strip()
        at, count = 0, 0
        while at < len(text):
            try:
                value, at = json.JSONDecoder().raw_decode(text, at)
            except json.JSONDecodeError as error:
                where = f"{name}, line {number + error.lineno - 1}"
                raise ValueError(f"{where}: broken JSON ({error.msg}). Mend or remove it.") from None
            except RecursionError:
                raise ValueError(f"{name}, line {number}: the JSON is nested too deeply.") from None
            for record in value if isinstance(value, list) else [value]:
                count += 1
                yield f"line {number}" if count == 1 else f"record {count} from line {number}", record
            while text[at : at + 1].isspace():
                at += 1


def documents(lines: Iterable[str], name: str) -> Iterator[Document]:
    """The documents of a file in either format, one at a time."""
    seen: set[str] = set()

    def parse(record: dict[str, Any]) -> Document:
        wikievents = record.keys() & {"doc_id", "tokens", "event_mentions"} and "evt_triggers" not in record
        document = from_wikievents(record) if wikievents else from_rams(record)
        if document.key in seen:
            raise ValueError(f"the document {document.key} is there twice")
        seen.add(document.key)
        return document

    return records(lines, name, parse)


def from_rams(record: dict[str, Any]) -> Document:
    """One passage with one event."""
    key, sentences = name_of(record["doc_key"]), record["sentences"]
    words = [word for sentence in sentences for word in words_of(sentence)]
    if len(record["evt_triggers"]) != 1:
        raise ValueError("the RAMS format has exactly one trigger in evt_triggers")
    start, last, types = record["evt_triggers"][0]
    arguments = tuple(
        Argument(span_of(span[0], span[1] + 1, len(words)), role_of(role))
        for _, span, role in record.get("gold_evt_links") or []
    )
    if not isinstance(types[0], list):
        raise ValueError('a trigger is written [start, end, [["type", 1.0]]]')
    event = Event(key, name_of(types[0][0]), span_of(start, last + 1, len(words)), arguments)
    sentence = [i for i, tokens in enumerate(sentences) for _ in tokens]
    return Document(key, "rams", words, sentence, [event])


def from_wikievents(record: dict[str, Any]) -> Document:
    """One document with all its events, whose arguments point to entity mentions."""
    key, words = name_of(record["doc_id"]), words_of(record["tokens"])
    if not all(len(pair) == 2 and isinstance(pair[0], list) for pair in record["sentences"]):
        raise ValueError('each sentence is written [[its tokens], "its text"]')
    sentence = [i for i, (tokens, _) in enumerate(record["sentences"]) for _ in tokens]
    if len(sentence) != len(words):
        raise ValueError(f"its sentences hold {len(sentence)} words and its tokens {len(words)}")
    mentions = {
        name_of(mention["id"]): span_of(mention["start"], mention["end"], len(words))
        for mention in record.get("entity_mentions") or []
    }
    events = []
    for index, event in enumerate(record["event_mentions"]):
        arguments = []
        for argument in event.get("arguments") or []:
            if (mention := name_of(argument["entity_id"])) not in mentions:
                raise ValueError(f"an argument points to {mention}, which is not in entity_mentions")
            arguments.append(Argument(mentions[mention], role_of(argument["role"])))
        trigger = span_of(event["trigger"]["start"], event["trigger"]["end"], len(words))
        events.append(Event(f"{key}-{index}", name_of(event["event_type"]), trigger, tuple(arguments)))
    return Document(key, "wikievents", words, sentence, events, complete=True, mentions=mentions)


def words_of(words: Any) -> list[str]:
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise ValueError("words must be given as a list of strings")
    "".join(words).encode()  # JSON can spell half of a surrogate pair, which is no text
    return [unicodedata.normalize("NFC", word).replace("\xa0", " ") for word in words]


def name_of(value: Any) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{value!r:.40} is not a name")
    return words_of([str(value)])[0].strip()


def role_of(value: Any) -> str:
    return re.sub(r"(?i)^evt\d+arg\d+(?=.)", "", name_of(value))  # RAMS writes evt089arg01victim


def span_of(start: Any, end: Any, words: int) -> Span:
    if not (0 <= start < end <= words and start % 1 == end % 1 == 0):
        raise ValueError(
            f"the span of words {start} to {end - 1} is empty or outside its {words}-word document"
        )
    return int(start), int(end)


def first_events(documents: Iterable[Document], limit: int) -> Iterator[Document]:
    """The documents that hold the first `limit` events, with any later events taken out."""
    for document in documents:
        if limit <= 0:
            return
        fits = len(document.events) <= limit
        yield document if fits else replace(document, events=document.events[:limit], complete=False)
        limit -= len(document.events)


# The ontology. Names match in any letter case, and keep their first spelling.


def read_ontology(lines: Iterable[str], name: str) -> Ontology:
    """RAMS's event_role_multiplicities.txt: on each line a type, then each role and its greatest count."""
    ontology = {}
    for number, line in enumerate(lines, start=1):
        if fields := unicodedata.normalize("NFC", line).split():
            kind, roles, counts = fields[0], fields[1::2], fields[2::2]
            if len(roles) != len(counts) or not all(count.isdecimal() for count in counts):
                raise ValueError(
                    f"{name}, line {number}: write a type, then each role and its greatest count."
                )
            ontology[kind] = {role: int(count) for role, count in zip(roles, counts, strict=True)}
    return ontology


def infer_ontology(documents: Iterable[Document]) -> Ontology:
    ontology: Ontology = {}
    types: dict[str, str] = {}
    spelling: dict[str, str] = {}
    for event in (event for document in documents for event in document.events):
        roles = ontology.setdefault(types.setdefault(event.type.casefold(), event.type), {})
        counts = Counter(spelling.setdefault(a.role.casefold(), a.role) for a in event.arguments)
        roles.update({role: max(count, roles.get(role, 0)) for role, count in counts.items()})
    return ontology


# Finding and downloading

SPLITS = ("train", "dev", "test")
SUFFIXES = (".jsonl", ".jsonlines", ".json")
ONTOLOGY = "event_role_multiplicities.txt"
MAX_BYTES = 2**29  # of one file; the largest official one has about a fortieth of this
ADDRESS = {
    "rams": "https://nlp.jhu.edu/rams/",
    "wikievents": "https://gen-arg-data.s3.us-east-2.amazonaws.com/wikievents/data/",
}
DOWNLOADS = {
    "rams": ["RAMS_1.0c.tar.gz"],
    "wikievents": [f"{split}.jsonl" for split in SPLITS] + [f"coref/{split}.jsonlines" for split in SPLITS],
}
SHA256 = {  # only of the files that we could check ourselves; the others must parse in full
    "dev.jsonl": "74a6cbef44c44f1add6882e54f0a966f0f1a35cc260f3079de1fe4312eabe285",
    "test.jsonl": "9885c0d94e4099d202a9f568c98c353055d600041f48f5fa96bcd569cc496c02",
}


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eventlens")


def find(dataset: str, given: Path | None = None) -> Path:
    """The folder with a data set's splits: the one given, or in $EVENTLENS_DATA, or cached, or downloaded."""
    if given is None:
        places = [Path(root, dataset) for root in (os.environ.get("EVENTLENS_DATA"), cache()) if root]
        given = next((place for place in places if any(place.glob("*"))), None)
    if given is None:
        download(dataset, given := cache() / dataset)
    if not given.exists():
        raise FileNotFoundError(
            f"There is no {given}. Name rams, wikievents, sample, or a folder that exists."
        )
    if given.is_file():
        return unpack(given)
    for folder in [given, given / dataset, given / "data", *sorted(given.glob("*/data"))]:
        if any(split_file(folder, split) for split in SPLITS):
            return folder
    for archive in sorted(given.glob("RAMS*.tar*"), reverse=True):
        return unpack(archive)
    raise FileNotFoundError(
        f"{given} holds no train, dev or test file ({', '.join(SUFFIXES)}). See docs/data.md."
    )


def split_file(folder: Path, split: str) -> Path | None:
    files = [
        path for path in folder.glob("*") if path.stem.lower() == split and path.suffix.lower() in SUFFIXES
    ]
    if len(files) > 1:
        raise ValueError(f"{folder} holds both {files[0].name} and {files[1].name}. Keep one of them there.")
    return files[0] if files else None


def ontology_file(folder: Path) -> Path | None:
    places = [folder / ONTOLOGY, folder.parent / "scorer" / ONTOLOGY]
    return next(filter(Path.is_file, places), None)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unpack(archive: Path) -> Path:
    """Copy the expected members of a tar archive into the cache, under names that we choose."""
    folder = cache() / "unpacked" / digest(archive)[:16]
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            copy_members(archive, Path(scratch, "whole"))
            Path(scratch, "whole").rename(folder)  # only a whole copy ever has this name
    return folder


def copy_members(archive: Path, folder: Path) -> None:
    expected = {split + suffix for split in SPLITS for suffix in SUFFIXES} | {ONTOLOGY}
    (folder / "coref").mkdir(parents=True)
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                path = PurePosixPath(member.name)
                if member.size > MAX_BYTES:
                    raise ValueError(f"{member.name} in {archive} is over the limit of {MAX_BYTES >> 20} MB.")
                if member.isfile() and path.name in expected and (source := tar.extractfile(member)):
                    target = (folder / "coref" if path.parent.name == "coref" else folder) / path.name
                    if target.exists():
                        raise ValueError(f"{archive} holds {path.name} twice. Unpack it and name one folder.")
                    target.write_bytes(source.read())
            tar.fileobj.read(2**20)  # gzip checks its checksum only at the very end
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault and not the archive's
            raise
        raise ValueError(f"{archive} is not a whole tar archive. Name a folder, or get it again.") from None
    if not any(split_file(folder, split) for split in SPLITS):
        raise ValueError(f"{archive} holds no train, dev or test file. See docs/data.md.")


def download(dataset: str, folder: Path) -> None:
    """Fetch and check every file aside, so that a download which fails leaves nothing in `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            whole = Path(scratch, "whole")
            for file in DOWNLOADS[dataset]:
                save_url(ADDRESS[dataset] + file, whole / file, SHA256.get(file))
            if dataset == "rams":
                copy_members(whole / DOWNLOADS[dataset][0], Path(scratch, "unpacked"))
                whole = Path(scratch, "unpacked")
            for split in SPLITS:
                path = split_file(whole, split)
                if not path or not list(documents(path.read_text("utf-8").split("\n"), path.name)):
                    raise ValueError(f"it has no {split} documents")
            for path in whole.glob("coref/*"):
                lines = path.read_text("utf-8").split("\n")
                list(records(lines, path.name, lambda record: record["clusters"]))
            if folder.is_dir():
                folder.rmdir()
            whole.rename(folder)
    except (OSError, ValueError, http.client.HTTPException) as error:
        addresses = "".join(f"\n  {ADDRESS[dataset]}{file}" for file in DOWNLOADS[dataset])
        raise OSError(
            f"Could not download {dataset}: {error}\nGet it from{addresses}\nand put it in {folder}, or name "
            "its folder with --data.\nTo try the model with no download: python scprg.py --dataset sample"
        ) from None


def save_url(url: str, path: Path, sha256: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with urllib.request.urlopen(url, timeout=30) as response, path.open("wb") as file:
        size = response.length
        with tqdm(desc=path.name, total=size, unit="B", unit_scale=True, leave=False) as progress:
            while chunk := response.read(2**16):
                progress.update(file.write(chunk))
                if file.tell() > MAX_BYTES:
                    raise ValueError(f"{path.name} is far larger than the published file")
    if size not in (None, path.stat().st_size) or sha256 not in (None, digest(path)):
        raise ValueError(f"{path.name} was cut off, or is not the published file")
