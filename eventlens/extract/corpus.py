"""A data set as the commands need it: found or downloaded, in splits, with what scoring needs beside them."""

import gzip
import http.client
import os
import random
import re
import socket
import tarfile
import tempfile
import urllib.request
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import data
import pos_tags
from data import Document, Ontology, Span
from eventlens import InputError, console, files
from eventlens.extract.labels import MAX_BYTES, SUFFIXES, read_documents

HEADS, ONTOLOGY = "heads.json", "event_role_multiplicities.txt"
SPLITS = {"train": ["train"], "dev": ["dev", "devel", "val", "valid", "validation"], "test": ["test"]}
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


@dataclass
class Split:
    documents: list[Document]
    parents: dict[str, list[int]] | None  # document -> each word's parent in the parse, for Head F1
    clusters: dict[str, dict[Span, int]] | None  # document -> each mention's entity, for Coref F1

    @property
    def events(self) -> list[tuple[Document, data.Event]]:
        return [(document, event) for document in self.documents for event in document.events]


class Corpus:
    def __init__(self, dataset: str, given: Path | None = None, limit: int | None = None) -> None:
        self.name, self.limit = dataset.lower(), limit
        self.read = lru_cache(1)(lambda path: list(read_documents(path)))  # one file may be two splits
        if self.name in DOWNLOADS:
            self.path = locate(given or published(self.name), self.name)
        elif given:
            raise InputError("--data says where rams or wikievents is. For other labels use --dataset.")
        elif self.name == "sample":
            self.path = files.SAMPLES / "news"
        else:
            name = Path(dataset).stem if Path(dataset).is_file() else Path(dataset).resolve().name
            self.name = f"own-{name}" if name in ("sample", *DOWNLOADS) else name
            self.path = locate(Path(dataset), self.name)
        self.folder = self.path if self.path.is_dir() else self.path.parent

    def file(self, split: str) -> Path | None:
        if self.path.is_file() or any(self.path.glob("*.ann")):  # one file, or brat's, is all for training
            return self.path if split == "train" else None
        return split_file(self.path, split)

    def documents(self, split: str) -> list[Document]:
        """With no dev file, a fifth of the training documents are dev, the same ones every time."""
        divided = split != "test" and self.file("dev") is None
        path = self.file("train" if divided else split)
        if path is None:
            raise FileNotFoundError(f"{self.path} has no {split}.jsonl. See docs/data.md.")
        documents, kept, room = self.read(path), [], self.limit or 2**62
        if divided:
            sources = sorted({d.source or d.key for d in documents})
            dev = set(random.Random(0).sample(sources, (len(sources) + 3) // 5))
            documents = [d for d in documents if ((d.source or d.key) in dev) == (split == "dev")]
        for d in documents:
            if room > 0:
                kept.append(replace(d, events=d.events[:room], complete=d.complete and len(d.events) <= room))
                room -= len(d.events)
        if not any(document.events for document in kept):
            raise InputError(f"{path} holds no events for {split}. Label more: see docs/data.md.")
        return kept

    @cached_property
    def held_out(self) -> dict[str, Split]:
        return {name: self.split(name) for name in ["dev", "test"] if name == "dev" or self.file(name)}

    @cached_property
    def train(self) -> list[Document]:
        dev = self.file("dev")
        if self.name == "wikievents" or (dev and dev.is_file() and files.file_digest(dev) in SHA256.values()):
            return [d for d in self.documents("train") if d.events]  # WikiEvents' others were never labelled
        return self.documents("train")

    def check(self) -> None:
        """Before training: refuse what would make the scores mean nothing, and say what will lower them."""
        dev = self.held_out["dev"]
        if not self.file("dev"):
            console.note(f"With no dev file, a fifth of the documents are dev: {len(dev.documents)}, seed 0.")
        if not any(event.arguments for _, event in dev.events):
            raise InputError("Dev has no arguments to choose an epoch and a threshold on. Label some.")
        for name, split in self.held_out.items():
            self.keep_apart(name, split.documents)
        known = {(kind.casefold(), role.casefold()) for kind in self.ontology for role in self.ontology[kind]}
        types, lacking = {kind.casefold() for kind in self.ontology}, set()
        for e in (event for split in self.held_out.values() for _, event in split.events):
            roles = {a.role for a in e.arguments if (e.type.casefold(), a.role.casefold()) not in known}
            lacking |= {f"{role} of {e.type}" for role in roles} if e.type.casefold() in types else {e.type}
        if lacking:
            console.note(f"Not in the training data, and so counted as misses: {', '.join(sorted(lacking))}.")

    def keep_apart(self, name: str, held_out: list[Document]) -> None:
        """A short sentence can recur by chance. A long text, its name as well, or a whole split cannot."""
        texts, named = {tuple(d.words) for d in self.train}, {(d.key, *d.words) for d in self.train}
        shared = [d for d in held_out if tuple(d.words) in texts]
        copied = any(len(d.words) > 50 or (d.key, *d.words) in named for d in shared)
        count = f"{len(shared)} of the {len(held_out)} {name} documents are also in train"
        if (copied or len(shared) == len(held_out)) and self.file(name) and self.name not in DOWNLOADS:
            raise InputError(f"{count}, such as {shared[0].key}. Keep each in one split.")
        if shared:
            console.note(f"{count}, word for word. They are left out of training.")
            texts -= {tuple(d.words) for d in shared}
            self.train = [d for d in self.train if tuple(d.words) in texts]

    @cached_property
    def ontology(self) -> Ontology:
        """The data set's own file if it has one, and then whatever else the training data uses."""
        given: Ontology = {}
        path = next(chain(self.folder.glob(ONTOLOGY), self.folder.parent.glob(f"scorer/{ONTOLOGY}")), None)
        for number, line in enumerate(data.words_of(files.read_text(path).splitlines()) if path else [], 1):
            kind, roles, counts = line.split()[:1], line.split()[1::2], line.split()[2::2]
            if len(roles) != len(counts) or not all(count.isdecimal() for count in counts):
                raise InputError(f"{path}, line {number}: write a type, then each role and its count.")
            given |= {name: dict(zip(roles, map(int, counts), strict=True)) for name in kind}
        spelling = {kind.casefold(): kind for kind in given}
        for name, seen in data.infer_ontology(self.train).items():
            known = given.setdefault(spelling.get(name.casefold(), name), {})
            known |= {role: n for role, n in seen.items() if role.casefold() not in map(str.casefold, known)}
        return given

    def split(self, name: str) -> Split:
        documents, known = self.documents(name), pos_tags.parents() | read_heads(self.folder / HEADS)
        parents = {d.key: known.get(pos_tags.document_key(d.words), []) for d in documents}
        parsed = all(len(parents[d.key]) == len(d.words) for d in documents)
        return Split(documents, parents if parsed else None, self.clusters(name, documents))

    def clusters(self, split: str, documents: list[Document]) -> dict[str, dict[Span, int]] | None:
        path = split_file(self.folder / "coref", split, True) or split_file(self.path, split, True)
        mentions = {document.key: document.mentions for document in documents}

        def parse(record: dict[str, Any]) -> tuple[str, dict[Span, int]]:
            key = data.name_of(record["doc_key"])
            spans = mentions.get(key, {})
            clusters = [map(data.name_of, cluster) for cluster in record["clusters"]]
            return key, {spans[m]: entity for entity, ids in enumerate(clusters) for m in ids if m in spans}

        return dict(data.records(files.read_text(path, MAX_BYTES), str(path), parse)) if path else None

    def fingerprint(self) -> str:
        """The same for the same events, wherever the files are and however they were saved."""
        splits = [self.train, *(split.documents for split in self.held_out.values())]
        each = [files.digest(d.key, d.words, d.sentence, d.complete, d.events) for d in chain(*splits)]
        return files.digest(self.ontology, list(map(len, splits)), each)


def read_heads(path: Path) -> dict[str, list[int]]:
    """What pos_tags.parents gives, for a user's own documents."""
    return next(data.records(files.read_text(path, MAX_BYTES), str(path), dict), {}) if path.exists() else {}


def split_file(folder: Path, split: str, coref: bool = False) -> Path | None:
    """A split's file, or its folder of brat's. WikiEvents' coreference files have the same names."""
    found = []
    for path in (p for p in folder.glob("*") if re.split("[._-]", p.name.lower())[0] in SPLITS[split]):
        if path.is_file() and path.suffix.lower() in SUFFIXES:
            with path.open("rb") as file:
                is_coref = folder.name == "coref" or b'"clusters"' in file.read(200)
            found += [path] if is_coref == coref else []
        elif any(path.glob("*.ann")) and not coref:
            found.append(path)
    found = [path for path in found if path.stem.lower() == split] or found  # before train.oneie.json
    if len(found) > 1:
        raise InputError(f"{folder} holds both {found[0].name} and {found[1].name}. Keep one of them there.")
    return found[0] if found else None


def locate(path: Path, name: str) -> Path:
    """The file of labels, or the folder of splits, that a path stands for."""
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Name rams, wikievents, sample, or a path that exists.")
    if path.is_file():
        return locate(unpack(path), name) if ".tar" in path.suffixes or path.suffix == ".tgz" else path
    alone = inside if len(inside := list(path.glob("[!.]*"))) == 1 else []  # as an archive unpacks
    for folder in [path, path / name, path / "data", *sorted(path.glob("*/data")), *alone]:
        if any(path.glob("*.ann")) or any(split_file(folder, split) for split in SPLITS):
            return folder
    for file in [*sorted(path.glob("RAMS*.tar*"), reverse=True), *filter(Path.is_file, alone)]:
        return locate(file, name)
    raise FileNotFoundError(f"{path} holds no train, dev or test file, and no .ann files. See docs/data.md.")


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eventlens")


def unpack(archive: Path, folder: Path | None = None) -> Path:
    """An archive's data files, by default in the cache. Only a whole copy ever has the folder's name."""
    folder = folder or cache() / "unpacked" / files.file_digest(archive)[:16]
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=files.writable(folder.parent)) as scratch:
            try:
                with tarfile.open(archive) as tar:
                    members = [m for m in tar if m.isfile() and m.name.endswith((*SUFFIXES, ONTOLOGY))]
                    tar.fileobj.read(2**20)  # gzip checks its checksum only at the very end
                    if sum(member.size for member in members) > MAX_BYTES:
                        raise InputError(f"{archive} holds over the limit of {MAX_BYTES >> 20} MB.")
                    tar.extractall(files.writable(Path(scratch, "whole")), members, filter="data")
            except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(f"{archive} is not a sound tar archive ({error}). Get it again.") from None
            Path(scratch, "whole").rename(folder)
    return folder


def published(name: str) -> Path:
    """From $EVENTLENS_DATA or the cache, or else downloaded aside, checked, and only then cached."""
    places = [Path(root, name) for root in (os.environ.get("EVENTLENS_DATA"), cache()) if root]
    if found := next((place for place in places if any(place.glob("*"))), None):
        return found
    socket.setdefaulttimeout(30)
    try:
        with tempfile.TemporaryDirectory(dir=files.writable(cache())) as scratch:
            whole = Path(scratch, "whole")
            for file in DOWNLOADS[name]:
                console.note(f"Downloading {ADDRESS[name]}{file}")
                files.writable((whole / file).parent)
                urllib.request.urlretrieve(ADDRESS[name] + file, whole / file)
                if SHA256.get(file) not in (None, files.file_digest(whole / file)):
                    raise InputError(f"{file} is not the published file")
            whole = unpack(whole / file, Path(scratch, "unpacked")) if name == "rams" else whole
            for split in SPLITS:
                Corpus(name, whole).split(split)  # every file must parse
            whole.replace(places[-1])
    except (OSError, InputError, data.InputError, http.client.HTTPException) as error:
        addresses = "".join(f"\n  {ADDRESS[name]}{file}" for file in DOWNLOADS[name])
        remedy = f"Save{addresses}\nin {places[-1]}, or try the model with no download: --dataset sample"
        raise OSError(f"Could not download {name}: {error}\n{remedy}") from None
    return places[-1]
