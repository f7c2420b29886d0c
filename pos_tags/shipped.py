"""The tables that ship in tables/. Each is gzipped JSON, read when it is first needed."""

import gzip
import hashlib
import json
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

TABLES = Path(__file__).parent / "tables"


@cache
def load_table(name: str) -> Any:
    return json.loads(gzip.decompress((TABLES / f"{name}.json.gz").read_bytes()))


def save_table(name: str, table: object) -> None:
    content = json.dumps(table, separators=(",", ":"), sort_keys=True).encode("ascii")
    # Without a time stamp, the same table is the same file.
    (TABLES / f"{name}.json.gz").write_bytes(gzip.compress(content, mtime=0))


def document_key(words: Sequence[str]) -> str:
    """A short hash that names a document by its words, however their accents are encoded."""
    content = json.dumps([unicodedata.normalize("NFC", word).replace("\xa0", " ") for word in words])
    return hashlib.sha256(content.encode("ascii")).hexdigest()[:16]


@cache
def parents() -> dict[str, list[int]]:
    """document_key -> for each word, the index of its dependency parent. A root points to itself."""
    # The file holds the step from each word to its parent: small numbers, which compress well.
    table = load_table("parents")
    return {key: [index + step for index, step in enumerate(steps)] for key, steps in table.items()}
