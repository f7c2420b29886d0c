"""Reading users' files, and writing ours so that nothing is lost and a crash never leaves half of one."""

import ast
import csv
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import chardet
import filelock
import jinja2

from eventlens import InputError, console, figures

PACKAGE = Path(__file__).parent
SAMPLES = PACKAGE / "samples"
MAX_TEXT_BYTES = 2**24  # about three million words
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "mac-roman", "iso8859-2", "cp1250"]
NOT_TEXT = {b"%PDF": "a PDF", b"PK\3\4": "a Word or zip", b"\xd0\xcf\x11\xe0": "a Word", b"{\\rtf": "an RTF"}


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text, with \\n for every kind of line end and no byte-order marks."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the name.")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is over the limit of {limit >> 20} MB. Split it into smaller files.")
    raw = path.read_bytes()
    for start, kind in NOT_TEXT.items():
        if raw.startswith(start):
            raise InputError(f"{path} is {kind} file. Save or unpack it as plain text.")
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS, compat_names=False)
    encoding, text = found["encoding"] or "utf-8", "\0"
    with suppress(UnicodeError):
        text = re.sub("(?m)^\ufeff", "", path.read_text(encoding))
    if "\0" in text:
        raise InputError(f"{path} is binary, or in an unknown encoding. Save it as UTF-8 text.")
    if not text.strip():
        raise InputError(f"{path} is empty. Check that it was saved.")
    if not encoding.startswith("utf") and not raw.isascii():
        if re.search(rb"\xe2\x80[\x93-\xa6]|\xc3[\xa0-\xbf]", raw):  # UTF-8's quotes and accents
            raise InputError(f"{path} mixes UTF-8 with another encoding. Open it and save it as UTF-8.")
        console.note(f"Read {path} as {encoding}. If its accents come out wrong, save it as UTF-8.")
    return text


def text_files(paths: Sequence[Path]) -> list[Path]:
    """The files named, with each folder replaced by its .txt files."""
    files = []
    for path in paths:
        inside = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".txt"]
        if path.is_dir() and not inside:
            raise InputError(f"{path} holds no .txt file. Name the files themselves.")
        files += inside or [path]
    return list({file.resolve(): file for file in files}.values())


def read_stored(path: Path, version: int) -> dict[str, Any]:
    """A JSON file of ours that carries a format version."""
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > version
    except ValueError, KeyError, TypeError:
        raise InputError(f"{path} is damaged, or was not written by eventlens. Use another folder.") from None
    if newer:
        raise InputError(f"{path} has format {stored['format']}, newer than {version}. Upgrade eventlens.")
    return stored


def digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def code_digest(*patterns: str) -> str:
    """Changes with any edit to these source files, but for one to comments or layout."""
    paths = [path for pattern in patterns for path in sorted(PACKAGE.parent.glob(pattern))]
    return digest([ast.dump(ast.parse(path.read_bytes())) for path in paths])


def numbered(path: Path) -> Iterator[Path]:
    """name, name-2, name-3, ..."""
    yield path
    path = path if path.name else path.resolve()  # "." has no name
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))


def unused(path: Path) -> Path:
    return next(each for each in numbered(path) if not each.exists())


def writable(folder: Path, *new_files: str) -> Path:
    """Make a folder and try it now, not after an hour's work. No file in it is replaced by a new one."""
    if taken := [name for name in new_files if (folder / name).exists()]:
        raise InputError(f"{folder} already holds {', '.join(taken)}. Name another folder with --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write to {folder} ({error.strerror}). Name another with --out.") from None
    return folder


def lock(folder: Path) -> filelock.BaseFileLock:
    """One command at a time works in a folder. The system lets go of the lock of one that is killed."""
    return filelock.FileLock(writable(folder) / ".lock")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write. It becomes `path`, in one step, only once it is whole and on the disk."""
    aside = path.with_name(f".{path.name}.partial")  # not a TemporaryDirectory, whose files stay private
    aside.mkdir(exist_ok=True)  # a kill may have left it
    try:
        yield (scratch := aside / path.name)
        scratch.chmod(aside.stat().st_mode & 0o666)  # safetensors would keep it from the rest of a lab
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        shutil.rmtree(aside)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Excel needs the byte-order mark to read accents, and an apostrophe to keep text from being run."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
        for row in rows:
            cells = [re.sub(r"^(?=\s*[-=+@])", "'", cell) if isinstance(cell, str) else cell for cell in row]
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)


def render(template: str, **values: Any) -> str:
    """In HTML every value is escaped, except the figures, which escape their own text."""
    loader, escape = jinja2.PackageLoader("eventlens"), jinja2.select_autoescape()
    pages = jinja2.Environment(loader=loader, autoescape=escape, undefined=jinja2.StrictUndefined)
    pages.trim_blocks = True
    pages.globals |= {"draw": figures, "table": console.table}
    return pages.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, render(template, **values))
    console.note(f"Page: {path}")
