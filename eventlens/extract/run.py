"""One whole training run: claim a folder, train, score the best epoch, and write the report."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import data
from eventlens import console, files, hardware
from eventlens.extract import report, score, store, train, untrained
from eventlens.extract.corpus import Corpus, Split
from eventlens.extract.model import Model
from eventlens.extract.recipe import PAPER_ON_WIKIEVENTS, PRESETS, Recipe

FEWEST_STEPS, MOST_EPOCHS = 800, 7  # small data gets more epochs, and then smaller batches


def choose_preset(model: str | None, device: torch.device) -> str:
    """What suits the device, but an earlier run's encoder keeps the rate that it was trained at."""
    preset, reason = "quick" if device.type == "cpu" else "base", f"this device ({device})"
    if model and store.is_run(Path(model)):
        by_rate = {recipe.rate: name for name, recipe in PRESETS.items()}
        preset, reason = by_rate.get(store.stored_request(Path(model)).get("rate", 0), preset), model
    console.note(f"Chose the preset {preset} for {reason}; --preset picks another.")
    return preset


def choose_recipe(preset: str, changes: dict[str, Any], corpus: Corpus, events: int) -> Recipe:
    recipe = PRESETS[preset]
    if not recipe.paper:
        batch = recipe.batch if events * MOST_EPOCHS >= FEWEST_STEPS * recipe.batch else recipe.batch // 2
        wanted = math.ceil(FEWEST_STEPS / math.ceil(events / batch))
        changes = {"batch": batch, "epochs": max(recipe.epochs, min(wanted, MOST_EPOCHS))} | changes
    elif corpus.train[0].format == "wikievents":
        changes = PAPER_ON_WIKIEVENTS | changes
    return replace(recipe, **changes)


def run(
    corpus: Corpus,
    preset: str | None,
    changes: dict[str, Any],
    out: Path | None,
    device: str | None,
    dtype: str | None,
) -> tuple[dict[str, Any], Path]:
    """The metrics and the folder. The same call resumes a stopped run, and repeats no finished one."""
    on, precision = hardware.choose(device, dtype)
    preset = preset or choose_preset(changes.get("model"), on)
    events = sum(len(document.events) for document in corpus.train)
    recipe = choose_recipe(preset, changes, corpus, events)
    request = asdict(recipe) | {"data": corpus.fingerprint(), "dtype": dtype}
    if Path(recipe.model).is_dir():  # a name is not enough: a folder's weights can be replaced
        request["weights"] = [data.digest(path) for path in sorted(Path(recipe.model).glob("*.safetensors"))]
    default = Path("runs", "-".join([corpus.name, preset, *(f"no-{part}" for part in recipe.without)]))
    folder = store.folder_for(request, out, default)
    if (folder / "metrics.json").is_file():
        console.note(f"{folder} already holds this run, finished.")
        return json.loads((folder / "metrics.json").read_bytes()), folder

    files.writable(folder)
    if (folder / store.CHECKPOINT).is_file():
        model = store.blank(folder).to_empty(device=on)
    else:
        model = untrained.build(recipe, corpus.train, corpus.ontology).to(on)
        while not store.claim(folder, request, model):
            folder = files.writable(store.folder_for(request, out, default))
    where = hardware.describe(on, precision)
    console.note(f"{recipe.model} ({where}): {recipe.epochs} epochs of {events:,} events -> {folder}")
    progress = train.Trainer(model, recipe, corpus.train, precision).fit(corpus.held_out["dev"], folder)
    metrics: dict[str, Any] = {
        "dataset": corpus.name,
        "train_events": events,
        "recipe": asdict(recipe),
        "hardware": f"{where}, {torch.get_num_threads()} threads",
        "training_seconds": round(progress.seconds),
        "history": progress.history,
        "best_epoch": max(reversed(progress.history), key=lambda entry: entry["dev_f1"])["epoch"],
    }

    model = store.load(folder, on, precision)  # scored exactly as users will load it
    for name, split in corpus.held_out.items():
        found = list(tqdm(model.predict(split.events), name, len(split.events), leave=False, unit="event"))
        score.write_predictions(folder / f"{name}.predictions.jsonl", found)
        metrics[name] = score.score(split, {event.key: event.arguments for event in found})
        metrics[name] |= from_text(model, split)
    report.write(folder / "report.html", model, metrics, name, split, found)
    files.write_json(folder / "metrics.json", metrics)  # last: it marks the run as finished
    (folder / store.CHECKPOINT).unlink()
    return metrics, folder


def from_text(model: Model, split: Split) -> dict[str, Any]:
    """Scores with nothing given but the words, on the documents whose events are all labelled."""
    documents = [document for document in split.documents if document.complete]
    if "trigger" not in model.thresholds or not documents:
        return {}
    triggers = [(d, event) for d, event, _ in model.find_triggers(documents, model.thresholds["trigger"])]
    found = zip((document for document, _ in triggers), model.predict(triggers), strict=True)
    return score.score_events(((d, event) for d in documents for event in d.events), found)
