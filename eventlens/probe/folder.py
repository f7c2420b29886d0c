"""The probe folder, in the study's own layout: <story>_<seg|noseg>/<TAG>_attention_all.npy."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from eventlens import InputError, console, files
from eventlens.probe.experiment import Array, Arrays, Result

FORMAT = 2  # format 1 is the same without the stories' own wordings, the list of arrays and tests.csv
SUFFIX = "_attention_all.npy"
HALVES = {"noseg": "control", "seg": "segmentation"}  # the study's folder names, and ours


def save(folder: Path, result: Result) -> None:
    """Write a story aside and move it in. The "seg" folder comes last, so a story that has one is whole."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        names = []
        for short, condition in HALVES.items():
            Path(scratch, short, "own" if result.own else "").mkdir(parents=True)
            for inner, arrays in [("", result.arrays), ("own/", result.own)]:
                for tag, array in arrays.get(condition, {}).items():
                    names.append(name := f"{short}/{inner}{tag}{SUFFIX}")
                    with files.replacing(Path(scratch, name)) as path:
                        np.save(path, array)
        stored = {"format": FORMAT, "arrays": names, **result.details}
        files.write_json(Path(scratch, "seg", "story.json"), stored)
        if old := [path for short in HALVES if (path := folder / f"{result.story}_{short}").exists()]:
            kept = Path(tempfile.mkdtemp(dir=files.writable(folder / "replaced"), prefix=f"{result.story}-"))
            for path in old:
                path.rename(kept / path.name)
            console.note(f"The earlier result for {result.story} is now in {kept}.")
        for short in HALVES:
            Path(scratch, short).rename(folder / f"{result.story}_{short}")


def stories(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix("_seg") for path in folder.glob("*_seg"))


def details(folder: Path, story: str) -> dict[str, Any]:
    path = folder / f"{story}_seg" / "story.json"
    return files.read_stored(path, FORMAT) if path.is_file() else {}


def missing(folder: Path, story: str) -> list[Path]:
    paths = [folder / f"{story}_{name}" for name in [*HALVES, *details(folder, story).get("arrays", [])]]
    return [path for path in paths if not path.exists()]


def load(folder: Path, story: str) -> Result:
    def read(inner: str) -> Arrays:
        paths = {HALVES[half]: (folder / f"{story}_{half}").glob(f"{inner}[!.]*{SUFFIX}") for half in HALVES}
        return {name: {p.name.removesuffix(SUFFIX): read_array(p) for p in paths[name]} for name in paths}

    if lost := missing(folder, story):
        raise FileNotFoundError(f"{lost[0]} is missing. Copy the folder again, or probe its story again.")
    stored = details(folder, story)
    return Result(story, read(""), read("own/") if stored.get("wording") else {}, stored)


def read_array(path: Path) -> Array:
    try:
        array = np.array(np.load(path, mmap_mode="r", allow_pickle=False), dtype=np.float64)
    except (ValueError, EOFError, TypeError):
        array = np.zeros(0)
    if array.ndim != 2 or not array.size or not np.isfinite(array).all():
        raise InputError(f"{path} is not a whole [layers, heads] array of finite numbers. Delete it.")
    return array


def load_all(folder: Path) -> list[Result]:
    """Every story of a folder, once, but for those with other settings than its last probe's."""
    names = stories(folder)
    if (folder / "results.json").is_file():
        last = files.read_stored(folder / "results.json", FORMAT).get("settings")
        if others := [story for story in names if details(folder, story).get("settings") != last]:
            console.note(f"Left out, having other settings than results.json: {', '.join(others)}.")
        names = [story for story in names if story not in others]
    unique: dict[str, Result] = {}
    for result in (load(folder, story) for story in names):
        numbers = sorted(array.tobytes().hex() for array in result.arrays["control"].values())
        if (twin := unique.setdefault(result.details.get("text") or str(numbers), result)) is not result:
            console.note(f"Left out {result.story}, which is the same story as {twin.story}.")
    results = list(unique.values())
    shapes = {array.shape for r in results for arrays in r.arrays.values() for array in arrays.values()}
    if not shapes:
        raise FileNotFoundError(f"{folder} holds no <story>_seg arrays. Name a folder that --probe wrote.")
    settings = [result.details.get("settings") for result in results]
    if len(shapes) > 1 or any(each != settings[0] for each in settings):
        raise InputError(f"{folder} mixes models or settings. Run its --probe command again, to the end.")
    return results


def check_ours(folder: Path) -> None:
    """Refuse to write over files that are not a probe's, or are of a newer format."""
    if not (folder / "results.json").is_file():
        files.writable(folder, "report.html", "tests.csv")
    elif files.read_stored(folder / "results.json", FORMAT)["format"] == 1:
        files.writable(folder, "tests.csv")
