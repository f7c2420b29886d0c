"""Reading users' files, and writing ours so that a crash never leaves half of one."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import charset_normalizer

SAMPLES = Path(__file__).parent / "samples"
MAX_TEXT_BYTES = 2**24  # about three million words
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
NOT_TEXT = {
    b"%PDF": "a PDF",
    b"PK\x03\x04": "a Word or zip",
    b"\xd0\xcf\x11\xe0": "a Word",
    b"{\\rtf": "an RTF",
}


@lru_cache
def encoding_of(path: Path, version: object) -> str:
    """This alone holds a whole file, so it is done once for each `version` of one."""
    raw = path.read_bytes()
    for start, kind in NOT_TEXT.items():
        if raw.startswith(start):
            raise ValueError(f"{path} is {kind} file. Save it as plain text.")
    # The first encoding that fits. Left to judge how tidy the text looks, the library misreads short UTF-8.
    fits = charset_normalizer.from_bytes(
        raw, cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False
    )
    match = min(fits, key=lambda fit: ENCODINGS.index(fit.encoding), default=None)
    if match is None or "\0" in str(match):
        raise ValueError(f"{path} is binary, or in an unknown encoding. Save it as UTF-8 text.")
    if not re.search(r"[^\s\ufeff]", str(match)):
        raise ValueError(f"{path} is empty. Check that it was saved.")
    if match.encoding == "cp1252" and re.search("â€|Ã[\xa0-\xbf]", str(match)):  # UTF-8's quotes and accents
        raise ValueError(f"{path} mixes UTF-8 with another encoding. Open it and save it again as UTF-8.")
    return match.encoding


def read_lines(path: Path, limit: int = MAX_TEXT_BYTES) -> Iterator[str]:
    """A text file's lines, one at a time. Each ends in one \\n, whatever system saved it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the name.")
    stat = path.stat()
    if stat.st_size > limit:
        raise ValueError(f"{path} is over the limit of {limit >> 20} MB. Split it into smaller files.")
    with path.open(encoding=encoding_of(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))) as file:
        for line in file:
            yield line.removeprefix("\ufeff")  # on any line: files get joined end to end


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def text_files(paths: Sequence[Path]) -> list[Path]:
    """The files named, with each folder replaced by its .txt files."""
    files = []
    for path in paths:
        inside = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".txt"]
        if path.is_dir() and not inside:
            raise ValueError(f"{path} holds no .txt file. Name the files themselves.")
        files += inside or [path]
    return list({file.resolve(): file for file in files}.values())


def read_stored(path: Path, version: int) -> dict[str, Any]:
    """A JSON file of ours that carries a format version."""
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > version
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged, or was not written by eventlens. Use another folder.") from None
    if newer:
        raise ValueError(f"{path} has format {stored['format']}, newer than {version}. Upgrade eventlens.")
    return stored


def numbered(path: Path) -> Iterator[Path]:
    """name, name-2, name-3, ..."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))


def writable(folder: Path) -> Path:
    """Make a folder and try it now, not after an hour's work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"Cannot write to {folder} ({error.strerror}). Name another folder with --out."
        ) from None
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write. It becomes `path`, in one step, only once it is whole and on the disk."""
    for stale in path.parent.glob(f".{path.name}.*.partial"):  # left by a kill
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        scratch = Path(folder, path.name)
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors would leave its file unreadable to the rest of a class or a lab
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)


def create(path: Path, text: str) -> bool:
    """Write a small file unless it exists. Of two processes that try at once, only one succeeds."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError:
        path.unlink(missing_ok=True)
        raise
    return True


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")
