"""What the command adds to scprg.py's training loop: a folder, checkpoints, dev scores and triggers."""

import copy
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from tqdm import tqdm

import bert
import scprg
from data import Document
from eventlens import InputError, console, files, hardware
from eventlens.extract import report, score, store, triggers
from eventlens.extract.corpus import Corpus, Split
from eventlens.extract.store import Run
from eventlens.hardware import Hardware

type Json = dict[str, Any]
SAVE_EVERY = 90  # seconds
THRESHOLDS = sorted(np.arange(-3, 3.1, 0.25).tolist(), key=abs)  # log-odds; a tie goes to the one nearest 0
SOURCES = ["bert.py", "data.py", "scprg.py", "eventlens/extract/*.py"]  # that a run's results depend on


def run(corpus: Corpus, preset: str, changes: Json, out: Path | None, on: Hardware) -> tuple[Json, Path]:
    """The metrics and the folder. The same call resumes a stopped run, and repeats no finished one."""
    preset = preset or choose_preset(corpus, changes.get("model"), on[0])
    if preset not in scprg.PRESETS:
        raise InputError(f"There is no preset {preset}. Choose one of {', '.join(scprg.PRESETS)}.")
    recipe = scprg.choose_recipe(corpus.train, preset, **changes)
    if store.is_run(start := Path(recipe.model)) and not recipe.paper:  # its classifier may rely on matching
        recipe = replace(recipe, matching=recipe.matching or store.blank(start).model.scprg.config.matching)
    request = asdict(recipe) | {"preset": preset, "dtype": hardware.name(on[1])}
    request |= {"data": corpus.fingerprint(), "code": files.code_digest(*SOURCES)}
    if Path(recipe.model).is_dir():  # a name is not enough: a folder's weights can be replaced
        request["weights"] = list(map(files.file_digest, sorted(Path(recipe.model).glob("*.safetensors"))))
    default = Path("runs", "-".join([corpus.name, preset, *(f"no-{part}" for part in recipe.without)]))
    for folder in files.numbered(out or default):
        for tries in count():
            if differing := differences(folder, request):
                break
            with suppress(filelock.Timeout), files.lock(folder).acquire(timeout=1):
                if not differences(folder, request):  # another command may have come first
                    metrics = finished(folder) or train(corpus, recipe, request, folder, on)
                    return conclude(corpus, metrics, folder, on), folder
            if tries == 0:
                console.note(f"Waiting for another command that is working in {folder}.")
        if "code" in differing:
            console.note(f"{folder} holds a run of other code, and is kept as it is.")
        elif folder == out:
            raise InputError(f"{out} differs in {', '.join(differing)}. Name another folder with --out.")
    raise AssertionError("the numbers never end")


def choose_preset(corpus: Corpus, model: str | None, device: torch.device) -> str:
    """An encoder gets the rates that suit its size, and an earlier run's keeps its preset."""
    if model and store.is_run(Path(model)):
        preset = store.blank(Path(model)).request["preset"] or "quick"
    elif model:
        width = bert.Config.from_published(bert.read_json(bert.fetch(model, "config.json"))).width
        preset = "quick" if width <= 512 else "base" if width <= 768 else "large"
    else:
        preset = "quick" if device.type == "cpu" or corpus.name == "sample" else "base"
    console.note(f"Chose the preset {preset}; --preset picks another.")
    return preset


def differences(folder: Path, request: Json) -> list[str]:
    """Empty if the folder is new, or holds this very run."""
    if not store.is_run(folder):
        return ["holding other files"] if any(folder.glob("[!.]*")) else []
    stored = files.read_stored(folder / "run.json", store.FORMAT).get("request", {})
    return [key for key, value in json.loads(json.dumps(request)).items() if stored.get(key) != value]


def finished(folder: Path) -> Json | None:
    if (folder / "metrics.json").is_file():
        with suppress(InputError, bert.InputError):
            store.load(folder, torch.device("cpu"), torch.float32)
            console.note(f"{folder} already holds this run, finished.")
            return bert.read_json(folder / "metrics.json")
        console.note(f"{folder} has lost its weights or another of its files, so it is trained again.")
        (folder / "metrics.json").unlink()
    return None


def train(corpus: Corpus, recipe: scprg.Recipe, request: Json, folder: Path, on: Hardware) -> Json:
    checkpoint, events = folder / store.CHECKPOINT, sum(len(document.events) for document in corpus.train)
    unsaved = checkpoint.exists() and not (folder / store.WEIGHTS).exists()
    if unsaved and store.load_tensors(checkpoint)[1]["history"]:  # the best epoch is lost, so start again
        checkpoint.unlink()
    if checkpoint.exists():
        (run := store.blank(folder)).modules.to_empty(device=on[0])
    else:
        store.describe(folder, run := untrained(corpus, recipe, request))
    dev, where = corpus.held_out["dev"].documents, f"{on[0]}, {request['dtype']}"
    reach = f"{out_of_reach(run.model, corpus.train)} in train; {out_of_reach(run.model, dev)} in dev"
    console.note(f"Labels out of reach: {reach}.")
    console.note(f"{recipe.model} ({where}): {recipe.epochs} epochs of {events:,} events -> {folder}")
    progress = fit(run, recipe, corpus, folder, on)
    return {
        "dataset": corpus.name,
        "train_events": events,
        "recipe": asdict(recipe),
        "hardware": f"{where}, {torch.get_num_threads()} threads",
        "training_seconds": round(progress["seconds"]),
        "history": progress["history"],
        "best_epoch": max(reversed(progress["history"]), key=merit)["epoch"],
    }


def conclude(corpus: Corpus, metrics: Json, folder: Path, on: Hardware) -> Json:
    """Score the best epoch and write the report, unless all of that is there."""
    needed = ["metrics.json", "report.html", *(f"{name}.predictions.jsonl" for name in corpus.held_out)]
    if all((folder / name).is_file() for name in needed):
        return metrics
    run = store.load(folder, *on)  # scored exactly as users will load it
    for name, split in corpus.held_out.items():
        found = list(tqdm(run.model.predict(split.documents), name, len(split.events), leave=False))
        score.write_predictions(folder / f"{name}.predictions.jsonl", found)
        metrics[name] = score.score(split, {event.key: event.arguments for event in found})
        if run.triggers and (complete := [document for document in split.documents if document.complete]):
            read = run.triggers.find(run.model, complete)
            read = [replace(document, events=list(run.model.predict([document]))) for document in read]
            metrics[name] |= score.score_events(complete, read)
    report.write(folder / "report.html", run.model, metrics, split, found)
    files.write_json(folder / "metrics.json", metrics)  # last: it marks the run as finished
    (folder / store.CHECKPOINT).unlink(missing_ok=True)
    return metrics


def untrained(corpus: Corpus, recipe: scprg.Recipe, request: Json) -> Run:
    earlier, start = None, None
    if store.is_run(Path(recipe.model)):
        earlier = store.load(Path(recipe.model), torch.device("cpu"), torch.float32)
        encoder, vocabulary = copy.deepcopy(earlier.model.scprg.encoder), earlier.model.vocabulary
        encoder.words.weight.data = encoder.words.weight.data[: vocabulary.trigger_marker]  # less its markers
        start = encoder, vocabulary.tokenizer
    model = scprg.build(recipe, corpus.train, corpus.ontology, start)
    labels = sorted({label for d in corpus.train if d.complete for label in triggers.labels_of(d)})
    run = Run(model, triggers.TriggerHead(model, labels) if labels and not recipe.paper else None, request)
    if earlier:
        store.inherit(run, earlier)
    return run


def out_of_reach(model: scprg.Model, documents: list[Document]) -> str:
    """The share of the arguments that are no candidate span, and why."""
    layout, reasons, total = model.vocabulary.layout, Counter[str](), 0
    for d, event, a in score.items(Split(documents, None, None)):
        words, total = d.words[a.start : a.end], total + 1
        if max(event.trigger[0] - a.start, a.end - event.trigger[1]) > layout.context:
            reasons[f"over {layout.context} words from the trigger"] += 1
        elif d.sentence[a.start] != d.sentence[a.end - 1]:
            reasons["across a sentence break"] += 1
        elif len(words) > 1 and sum(map(len, model.vocabulary.pieces(words))) > layout.longest_span:
            reasons[f"over {layout.longest_span} tokens long"] += 1
        elif set(words) & set(layout.excluded):
            reasons["with a mark that is rare in arguments"] += 1
    why = f" ({', '.join(f'{n} {reason}' for reason, n in reasons.most_common())})" if reasons else ""
    return f"{reasons.total()} of {total:,}, {reasons.total() / total:.1%}{why}"


def fit(run: Run, recipe: scprg.Recipe, corpus: Corpus, folder: Path, on: Hardware) -> Json:
    """Train from the folder's checkpoint, if any, and leave the best epoch on dev as its model."""
    model, head, bfloat16 = run.model, run.triggers, on[1] == torch.bfloat16
    optimiser = scprg.make_optimiser(model.scprg.encoder, run.modules.to(on[0]))
    per_epoch = math.ceil(sum(len(document.events) for document in corpus.train) / recipe.batch)
    progress: Json = {"step": 0, "loss": 0.0, "seconds": 0.0, "history": []}
    if (folder / store.CHECKPOINT).exists():
        progress = store.load_checkpoint(folder, run, optimiser)
        console.note(f"Resuming at step {progress['step']} of {per_epoch * recipe.epochs}.")
    lessons = head.lessons(model, corpus.train) if head else []

    def trigger_loss(step: int) -> torch.Tensor | None:
        chosen = triggers.share([len(ids) for (ids, _), _ in lessons], step, per_epoch, recipe.seed)
        return head.loss(model, [lessons[index] for index in chosen]) if head and chosen else None

    steps = scprg.steps(model, optimiser, recipe, corpus.train, bfloat16, progress["step"], trigger_loss)
    saved, history = time.monotonic(), progress["history"]
    began = saved - progress["seconds"]
    for loss in tqdm(steps, "Training", per_epoch * recipe.epochs, initial=progress["step"], smoothing=0.02):
        if not math.isfinite(loss):
            raise InputError("Training diverged. Try another --seed, or --dtype float32.")
        progress["step"] += 1
        progress["loss"] += loss / per_epoch
        if ended := progress["step"] % per_epoch == 0:
            with torch.autocast(model.device.type, torch.bfloat16, bfloat16):
                thresholds, reached = tune(run, corpus.held_out["dev"])
            history.append({"epoch": len(history) + 1, "loss": progress["loss"], **reached})
            if merit(history[-1]) == max(map(merit, history)):
                store.save_tensors(folder / store.WEIGHTS, run.modules.state_dict(), thresholds)
            tqdm.write(", ".join(f"{key} {value:.4g}" for key, value in history[-1].items()), sys.stderr)
            progress["loss"] = 0.0
        progress["seconds"] = time.monotonic() - began
        if ended or time.monotonic() - saved > SAVE_EVERY:
            store.save_checkpoint(folder, run, optimiser, progress)
            saved = time.monotonic()
    return progress


def merit(epoch: dict[str, float]) -> tuple[float, float]:
    return epoch["dev_f1"], epoch.get("dev_trigger_f1", 0)


def tune(run: Run, dev: Split) -> tuple[dict[str, float], dict[str, float]]:
    """The thresholds that do best on dev, and the F1 that each reaches there."""
    model, choices = run.model.eval(), [0.0] if run.model.paper else THRESHOLDS

    def best(gold: list[Hashable], scored: list[tuple[Hashable, float]]) -> tuple[float, float]:
        kept = {t: [key for key, p in scored if p > scprg.probability(t)] for t in choices}
        return max(((t, score.f1(gold, kept[t])["f1"]) for t in choices), key=lambda pair: pair[1])

    thresholds, reached, model.threshold = {}, {}, min(choices)
    gold = [score.argument_key(e, a) for _, e, a in score.items(dev)]
    scored = [(score.argument_key(e, a), a.score) for e in model.predict(dev.documents) for a in e.arguments]
    thresholds["argument"], reached["dev_f1"] = best(gold, scored)
    if head := run.triggers:
        complete, head.threshold = [document for document in dev.documents if document.complete], min(choices)
        gold = [score.trigger_key(d, e) for d in complete for e in d.events]
        scored = [(score.trigger_key(d, e), e.score) for d in head.find(model, complete) for e in d.events]
        thresholds["trigger"], reached["dev_trigger_f1"] = best(gold, scored)
    return thresholds, reached
