"""A data set as the commands need it: its splits, its ontology, and what scoring needs beside them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import data
import pos_tags
from data import Document, Ontology, Span
from eventlens import files

HEADS = "heads.json"


def read_documents(path: Path) -> Iterator[Document]:
    return data.documents(files.read_lines(path, data.MAX_BYTES), str(path))


def read_heads(path: Path) -> dict[str, list[int]]:
    """What pos_tags.parents gives, for a user's own documents."""
    tables = data.records(files.read_lines(path, data.MAX_BYTES), str(path), dict) if path.is_file() else []
    return {key: parents for table in tables for key, parents in table.items()}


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
        self.limit = limit
        if dataset.lower() in data.DOWNLOADS:
            self.name = dataset.lower()
            self.folder = data.find(self.name, given)
        elif given:
            raise ValueError(
                "--data says where rams or wikievents is. For your own files use --dataset FOLDER."
            )
        elif dataset.lower() == "sample":
            self.name, self.folder = "sample", files.SAMPLES / "news"
        else:
            name = Path(dataset).resolve().name
            self.name = f"own-{name}" if name in ("sample", *data.DOWNLOADS) else name
            self.folder = data.find(self.name, Path(dataset))

    def has(self, split: str) -> bool:
        return data.split_file(self.folder, split) is not None

    def documents(self, split: str) -> list[Document]:
        path = data.split_file(self.folder, split)
        if path is None:
            raise FileNotFoundError(f"{self.folder} has no {split}.jsonl. See docs/data.md.")
        documents = read_documents(path)
        kept = list(data.first_events(documents, self.limit) if self.limit else documents)
        if not any(document.events for document in kept):
            raise ValueError(f"{path} holds no events. See docs/data.md.")
        return kept

    @cached_property
    def train(self) -> list[Document]:
        return self.documents("train")

    @cached_property
    def held_out(self) -> dict[str, Split]:
        return {name: self.split(name) for name in ["dev", "test"] if name == "dev" or self.has(name)}

    @cached_property
    def ontology(self) -> Ontology:
        """The data set's own file if it has one, and then whatever else the training data uses."""
        path = data.ontology_file(self.folder)
        given = data.read_ontology(files.read_lines(path), str(path)) if path else {}
        spelling = {kind.casefold(): kind for kind in given}
        for kind, roles in data.infer_ontology(self.train).items():
            known = given.setdefault(spelling.get(kind.casefold(), kind), {})
            known |= {role: n for role, n in roles.items() if role.casefold() not in map(str.casefold, known)}
        return given

    def split(self, name: str) -> Split:
        documents = self.documents(name)
        return Split(documents, self.parents(documents), self.clusters(name, documents))

    def parents(self, documents: list[Document]) -> dict[str, list[int]] | None:
        known = pos_tags.parents() | read_heads(self.folder / HEADS)
        found = {document.key: known.get(pos_tags.document_key(document.words), []) for document in documents}
        return found if all(len(found[d.key]) == len(d.words) for d in documents) else None

    def clusters(self, split: str, documents: list[Document]) -> dict[str, dict[Span, int]] | None:
        path = data.split_file(self.folder / "coref", split)
        if path is None:
            return None
        mentions = {document.key: document.mentions for document in documents}

        def parse(record: dict[str, Any]) -> tuple[str, dict[Span, int]]:
            key = data.name_of(record["doc_key"])
            spans = mentions.get(key, {})
            clusters = [map(data.name_of, cluster) for cluster in record["clusters"]]
            return key, {spans[m]: entity for entity, ids in enumerate(clusters) for m in ids if m in spans}

        return dict(data.records(files.read_lines(path, data.MAX_BYTES), str(path), parse))

    def fingerprint(self) -> str:
        """The same for the same events, wherever the files are and however they were saved."""
        digest = hashlib.sha256(repr(self.ontology).encode())
        for documents in [self.train, *(split.documents for split in self.held_out.values())]:
            for d in documents:
                events = [(e.type, e.trigger, [(a.span, a.role) for a in e.arguments]) for e in d.events]
                digest.update(ascii((d.key, d.words, d.sentence, d.complete, events)).encode())
        return digest.hexdigest()[:16]
