"""The probe folder, in the study's own layout: <story>_<seg|noseg>/<TAG>_attention_all.npy."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eventlens import console, files
from eventlens.probe.settings import CONDITIONS

FORMAT = 1
SUFFIX = "_attention_all.npy"


@dataclass
class Result:
    story: str
    arrays: dict[str, dict[str, NDArray[np.float64]]]  # condition -> tag -> [layers, heads]
    details: dict[str, Any]  # the text, tags, replies and settings; empty for the authors' own arrays


def save(folder: Path, result: Result) -> None:
    """Write a story aside and move it in. The "seg" folder comes last, so a story that has one is whole."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        for short, condition in CONDITIONS.items():
            Path(scratch, short).mkdir()
            for tag, array in result.arrays[condition].items():
                with files.replacing(Path(scratch, short, tag + SUFFIX)) as path, path.open("wb") as file:
                    np.save(file, array)
        files.write_json(Path(scratch, "seg", "story.json"), {"format": FORMAT, **result.details})
        if old := [path for short in CONDITIONS if (path := folder / f"{result.story}_{short}").exists()]:
            kept = Path(tempfile.mkdtemp(dir=files.writable(folder / "replaced"), prefix=f"{result.story}-"))
            for path in old:
                path.rename(kept / path.name)
            console.note(f"The earlier result for {result.story} is now in {kept}.")
        for short in reversed(CONDITIONS):
            Path(scratch, short).rename(folder / f"{result.story}_{short}")


def details(folder: Path, story: str) -> dict[str, Any]:
    path = folder / f"{story}_seg" / "story.json"
    return files.read_stored(path, FORMAT) if path.is_file() else {}


def load(folder: Path, story: str) -> Result:
    arrays = {}
    for short, condition in CONDITIONS.items():
        if not (half := folder / f"{story}_{short}").is_dir():
            raise FileNotFoundError(f"{half} is missing. Each story needs a _seg and a _noseg folder.")
        arrays[condition] = {
            path.name.removesuffix(SUFFIX): read_array(path) for path in half.glob(f"[!.]*{SUFFIX}")
        }
    return Result(story, arrays, details(folder, story))


def read_array(path: Path) -> NDArray[np.float64]:
    try:
        array = np.array(np.load(path, mmap_mode="r", allow_pickle=False), dtype=np.float64)
    except (ValueError, EOFError, TypeError):
        array = np.zeros(0)
    if array.ndim != 2 or not array.size or not np.isfinite(array).all():
        raise ValueError(
            f"{path} is not a whole [layers, heads] array of finite numbers. Run its story again."
        )
    return array


def load_all(folder: Path) -> list[Result]:
    """Every story of a folder, but for those that were run with other settings than its last probe's."""
    stories = sorted(path.name.removesuffix("_seg") for path in folder.glob("*_seg"))
    if (folder / "results.json").is_file():
        last = files.read_stored(folder / "results.json", FORMAT).get("settings")
        if others := [story for story in stories if details(folder, story).get("settings") != last]:
            console.note(f"Left out, having other settings than results.json: {', '.join(others)}.")
        stories = [story for story in stories if story not in others]
    results = [load(folder, story) for story in stories]
    shapes = {array.shape for r in results for arrays in r.arrays.values() for array in arrays.values()}
    if not shapes:
        raise FileNotFoundError(f"{folder} holds no <story>_seg arrays. Name a folder that --probe wrote.")
    settings = [result.details.get("settings") for result in results]
    if len(shapes) > 1 or any(each != settings[0] for each in settings):
        raise ValueError(f"{folder} mixes models or settings. Run its --probe command again, to the end.")
    return results


def check_ours(folder: Path) -> None:
    """Refuse to write over a report or results that are not a probe's, or are of a newer format."""
    if (folder / "results.json").is_file():
        files.read_stored(folder / "results.json", FORMAT)
    elif (folder / "report.html").exists():
        raise ValueError(f"{folder} holds another report.html. Name another folder with --out.")
