"""The run folder: claiming one, and saving and loading what it holds. docs/training.md lists its files."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import bert
import scprg
from eventlens import files
from eventlens.extract.batches import Layout, Vocabulary
from eventlens.extract.model import Model

FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def stored_request(folder: Path) -> dict[str, Any]:
    """What a run was asked for: its recipe, data and precision."""
    return files.read_stored(folder / "run.json", FORMAT).get("request", {})


def conflict(folder: Path, request: dict[str, Any]) -> str | None:
    """Why this run cannot have a folder, unless the folder is new or holds this very run."""
    if not is_run(folder):
        return "holds other files" if any(folder.glob("[!.]*")) else None
    stored = stored_request(folder)
    differences = [key for key, value in json.loads(json.dumps(request)).items() if stored.get(key) != value]
    return f"holds a run that differs in {', '.join(differences)}" if differences else None


def folder_for(request: dict[str, Any], out: Path | None, default: Path) -> Path:
    if out and (reason := conflict(out, request)):
        raise ValueError(f"{out} {reason}. Name another folder with --out.")
    return out or next(folder for folder in files.numbered(default) if not conflict(folder, request))


def claim(folder: Path, request: dict[str, Any], model: Model) -> bool:
    """Write everything but the weights. False if another run, started at the same time, got there first."""
    description = {
        "format": FORMAT,
        "request": request,
        "encoder": asdict(model.scprg.encoder.config),
        "head": asdict(model.scprg.config),
        "layout": asdict(model.vocabulary.layout),
    }
    if not files.create(folder / "run.json", json.dumps(description, indent=1)) and conflict(folder, request):
        return False
    files.write_json(folder / "ontology.json", model.vocabulary.ontology)
    files.write_text(folder / "tokenizer.json", model.vocabulary.tokenizer.backend.to_str())
    return True


def save_tensors(path: Path, tensors: dict[str, Tensor], notes: Any) -> None:
    """The notes are inside the file, so that they and the tensors can only change together."""
    try:
        with files.replacing(path) as scratch:
            safetensors.torch.save_file(tensors, scratch, {"notes": json.dumps(notes)})
    except (safetensors.SafetensorError, OSError) as error:
        raise OSError(
            f"Could not save {path} ({error}). Free some space, then run the same command."
        ) from None


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            return tensors, json.loads(file.metadata()["notes"])
    except safetensors.SafetensorError:
        raise ValueError(f"{path} is cut short or damaged. Copy it again, or train again.") from None


def blank(folder: Path) -> Model:
    """The model that a folder describes, with no weights yet. It needs nothing outside the folder."""
    if not is_run(folder):
        raise FileNotFoundError(
            f"{folder} is not a run folder. Make one with: python scprg.py --dataset sample"
        )
    run = files.read_stored(folder / "run.json", FORMAT)
    try:
        encoder, head = bert.Config(**run["encoder"]), scprg.Config(**run["head"])
        layout, paper = Layout(**run["layout"]), run["request"]["paper"]
    except (KeyError, TypeError):
        raise ValueError(f"{folder / 'run.json'} is damaged. Copy it again, or train again.") from None
    tokenizer = bert.Tokenizer(folder / "tokenizer.json")
    vocabulary = Vocabulary(tokenizer, bert.read_json(folder / "ontology.json"), layout, encoder.vocabulary)
    with torch.device("meta"):
        return Model(bert.Bert(encoder), head, vocabulary, paper)


def load(folder: Path, device: torch.device, dtype: torch.dtype) -> Model:
    model = blank(folder)
    if not (folder / "model.safetensors").is_file():
        raise FileNotFoundError(f"{folder} has no model yet. Run its training command again, to the end.")
    weights, model.thresholds = load_tensors(folder / "model.safetensors")
    try:
        model.load_state_dict(
            {name: w.to(device, dtype, copy=True) for name, w in weights.items()}, assign=True
        )
    except RuntimeError:
        raise ValueError(f"The files in {folder} are from different runs. Copy the folder again.") from None
    return model.eval()
