"""The run folder, whose files docs/training.md lists: saving it, loading it, and starting from it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import bert
import scprg
from eventlens import InputError, files
from eventlens.extract.triggers import TriggerHead

FORMAT = 2
WEIGHTS, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"


@dataclass
class Run:
    model: scprg.Model
    triggers: TriggerHead | None
    request: dict[str, Any]  # its recipe, preset, data, code and precision

    @property
    def modules(self) -> nn.Module:
        triggers = {"triggers": self.triggers} if self.triggers else {}
        return nn.ModuleDict({"scprg": self.model.scprg, **triggers})


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def describe(folder: Path, run: Run) -> None:
    """Write everything but the weights. Rows of weights follow the ontology's order, so it goes in lists."""
    head, vocabulary = run.model.scprg, run.model.vocabulary
    shapes: Any = {"encoder": head.encoder.config, "head": head.config, "layout": vocabulary.layout}
    stored: Any = {"format": FORMAT, "request": run.request} | {k: asdict(shapes[k]) for k in shapes}
    stored["ontology"] = [[kind, list(roles.items())] for kind, roles in vocabulary.ontology.items()]
    files.write_json(folder / "run.json", stored | {"triggers": run.triggers and run.triggers.labels})
    files.write_json(folder / "ontology.json", vocabulary.ontology)
    files.write_text(folder / "tokenizer.json", vocabulary.tokenizer.backend.to_str())


def from_format_1(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had the order of types only in ontology.json, no preset's name, and capped roles."""
    ontology, request = bert.read_json(path := folder / "ontology.json"), stored["request"]
    resaved = path.read_text("utf-8") != json.dumps(ontology, indent=1) + "\n"
    if resaved and json.dumps(ontology) == json.dumps(ontology, sort_keys=True):
        raise InputError(f"{path} was saved again with sorted keys, but its order matters. Restore it.")
    request["preset"] = {2e-4: "quick", 5e-5: "base", 2e-5: "large", 3e-5: "paper"}.get(request["rate"])
    stored["head"]["capped"] = True  # its threshold was chosen so
    listed = [[kind, list(roles.items())] for kind, roles in ontology.items()]
    return stored | {"ontology": listed, "triggers": None if request["paper"] else []}


def save_tensors(path: Path, tensors: dict[str, Tensor], notes: Any) -> None:
    """The notes are inside the file, so that they and the tensors can only change together."""
    try:
        with files.replacing(path) as scratch:
            safetensors.torch.save_file(tensors, scratch, {"notes": json.dumps(notes)})
    except (safetensors.SafetensorError, OSError) as error:
        raise OSError(f"Could not save {path} ({error}). Free some space; run the same command.") from None


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            return tensors, json.loads(file.metadata()["notes"])
    except safetensors.SafetensorError, FileNotFoundError:
        raise InputError(f"{path} is missing or damaged. Copy it again, or train again.") from None


def blank(folder: Path) -> Run:
    """The model that a folder describes, with no weights yet. It needs nothing outside the folder."""
    if not is_run(folder):
        raise InputError(f"{folder} is not a run folder. Make one with: python scprg.py --dataset sample")
    stored = files.read_stored(folder / "run.json", FORMAT)
    tokenizer = bert.Tokenizer(folder / "tokenizer.json")
    try:
        stored = from_format_1(folder, stored) if stored["format"] == 1 else stored
        encoder, head = bert.Config(**stored["encoder"]), scprg.Config(**stored["head"])
        layout, request = scprg.Layout(**stored["layout"]), stored["request"]
        ontology = {kind: dict(roles) for kind, roles in stored["ontology"]}
        labels = [(tuple(starting), tuple(going_on)) for starting, going_on in stored["triggers"] or []]
    except KeyError, TypeError, AttributeError:
        raise InputError(f"{folder / 'run.json'} is damaged. Copy it again, or train again.") from None
    vocabulary = scprg.Vocabulary(tokenizer, ontology, layout, encoder.vocabulary)
    with torch.device("meta"):
        model = scprg.Model(scprg.SCPRG(bert.Bert(encoder), head), vocabulary, request["paper"])
        return Run(model, None if stored["triggers"] is None else TriggerHead(model, labels), request)


def load(folder: Path, device: torch.device, dtype: torch.dtype) -> Run:
    run, (weights, thresholds) = blank(folder), load_tensors(folder / WEIGHTS)
    weights = {name: weight.to(device, dtype, copy=True) for name, weight in weights.items()}
    try:
        run.modules.load_state_dict(weights, assign=True)  # it copies nothing, so only a misfit can fail
    except RuntimeError:
        raise InputError(f"The weights in {folder} are of another run, or of other code.") from None
    run.model.eval().threshold = thresholds["argument"]
    if run.triggers:
        run.triggers.threshold = thresholds.get("trigger")
    return run


def named_rows(run: Run) -> dict[str, dict[Any, int]]:
    """The modules whose rows depend on the data set, and what each such row stands for."""
    vocabulary, labels = run.model.vocabulary, run.triggers.labels if run.triggers else []
    markers = {f"type {kind.casefold()}": row for kind, row in vocabulary.type_marker.items()}
    markers |= {f"role {role}": row for role, row in vocabulary.role_marker.items()}
    return {
        "scprg.encoder.words": {"trigger": vocabulary.trigger_marker} | markers,
        "scprg.length": {row: row for row in range(vocabulary.layout.longest_span)},
        "scprg.classifier": {"": 0} | vocabulary.role_index,
        "triggers.linear": {label: row for row, label in enumerate(labels)},
    }


def inherit(run: Run, earlier: Run) -> None:
    """Copy each weight of an earlier run that fits. Types and roles are matched by name, not by place."""
    ours, theirs = run.modules.state_dict(), earlier.modules.state_dict()
    here, there = named_rows(run), named_rows(earlier)
    for name in ours.keys() & theirs.keys():
        module = name.rpartition(".")[0]
        if module in here and ours[name].shape[1:] == theirs[name].shape[1:]:
            for label in here[module].keys() & there[module].keys():
                ours[name][here[module][label]] = theirs[name][there[module][label]]
        elif ours[name].shape == theirs[name].shape:
            ours[name].copy_(theirs[name])


def save_checkpoint(folder: Path, run: Run, optimiser: torch.optim.Optimizer, progress: Any) -> None:
    tensors = {f"model/{name}": weight for name, weight in run.modules.state_dict().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": moment for name, moment in moments.items()}
    save_tensors(folder / CHECKPOINT, tensors, progress)


def load_checkpoint(folder: Path, run: Run, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
    tensors, progress = load_tensors(folder / CHECKPOINT)
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        owner, name = key.split("/")
        groups.setdefault(owner, {})[name] = tensor.clone()  # not mapped to a file that will be replaced
    run.modules.load_state_dict(groups.pop("model"))
    optimiser.load_state_dict(optimiser.state_dict() | {"state": {int(i): groups[i] for i in groups}})
    return progress
