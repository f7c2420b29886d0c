"""The training loop. Each step depends only on the saved state and its own number, so resuming is exact."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import scprg
from data import Document
from eventlens import console
from eventlens.extract import batches, score, store, triggers
from eventlens.extract.corpus import Split
from eventlens.extract.model import Model, probability
from eventlens.extract.recipe import Recipe

SAVE_EVERY = 90  # seconds
PASSAGE_TOKENS = 600  # in a step, at most: the trigger head overfits sooner than SCPRG does
THRESHOLDS = sorted(np.arange(-3, 3.1, 0.25).tolist(), key=abs)  # log-odds; a tie goes to the one nearest 0


def shuffled(lengths: Sequence[int], count: int, random: np.random.Generator) -> list[list[int]]:
    """`count` batches in random order, each of like lengths. The noise varies who meets whom."""
    order = np.argsort(np.array(lengths) * random.uniform(0.97, 1.03, len(lengths)), kind="stable")
    groups = np.array_split(order, count)
    return [groups[index].tolist() for index in random.permutation(count)]


@dataclass
class Progress:
    step: int = 0
    loss: float = 0.0  # summed over this epoch's steps
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # one entry for each epoch


class Trainer:
    def __init__(
        self, model: Model, recipe: Recipe, documents: Sequence[Document], dtype: torch.dtype
    ) -> None:
        self.model, self.recipe, self.progress = model, recipe, Progress()
        # The weights stay in float32, where small updates are not rounded away.
        self.autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
        vocabulary, encoder = model.vocabulary, model.scprg.encoder
        pairs = [(vocabulary.example(d, event), event) for d in documents for event in d.events]
        self.events = [(example, event) for example, event in pairs if example]
        limit = encoder.config.max_tokens
        self.lessons = [
            x for d in documents for x in triggers.lessons(vocabulary, d, limit) if model.triggers
        ]
        self.finds_triggers = bool(model.triggers) and any(document.complete for document in documents)
        self.per_epoch = math.ceil(len(self.events) / recipe.batch)
        self.steps = self.per_epoch * recipe.epochs
        # Gradients are made once and reused. A step adds only the few rows of the word table that it read.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        encoder.words.sparse = True
        heads = [p for name, p in model.named_parameters() if not name.startswith("scprg.encoder.")]
        self.optimiser = torch.optim.AdamW(
            [{"params": list(encoder.parameters())}, {"params": heads}], weight_decay=0.01, fused=True
        )

    def plan(self, epoch: int) -> list[tuple[list[int], list[int]]]:
        """For each step of an epoch, its events and its passages for the trigger head."""
        random = np.random.default_rng([self.recipe.seed, epoch])
        events = shuffled([len(example.ids) for example, _ in self.events], self.per_epoch, random)
        lengths = [len(passage.ids) for passage, _ in self.lessons]
        groups = shuffled(lengths, self.per_epoch, random)
        passages = [group and group[: max(1, PASSAGE_TOKENS // lengths[group[0]])] for group in groups]
        return list(zip(events, passages, strict=True))

    def step(self, events: list[int], passages: list[int]) -> torch.Tensor:
        model, recipe, number = self.model.train(), self.recipe, self.progress.step
        torch.manual_seed(recipe.seed * 1_000_003 + number)  # a CPU keeps only the low 32 bits
        rising = (number + 1) / (recipe.warmup * self.steps)
        falling = (1 - number / self.steps) / (1 - recipe.warmup)
        for group, rate in zip(self.optimiser.param_groups, (recipe.rate, recipe.head_rate), strict=True):
            group["lr"] = rate * min(rising, falling, 1)

        # Long inputs go through in parts, which bounds the memory. The gradient is the whole batch's.
        total, room = torch.zeros((), device=model.device), 3 * model.batch_tokens
        for part in batches.by_length({i: len(self.events[i][0].ids) for i in events}, room):
            examples, labelled = zip(*(self.events[i] for i in part), strict=True)
            batch = model.vocabulary.batch(examples, model.device)
            with self.autocast:
                out = model.scprg(batch)
            gold = batches.gold(examples, labelled, batch)
            loss = scprg.loss(out, batch, gold, recipe.paper) * len(part) / len(events)
            loss.backward()
            total += loss.detach()
        for part in batches.by_length({i: len(self.lessons[i][0].ids) for i in passages}, room):
            assert model.triggers
            texts, labels = zip(*(self.lessons[i] for i in part), strict=True)
            with self.autocast:
                logits = model.triggers(model.scprg.encoder, texts)
            (triggers.loss(logits, labels) / len(events)).backward()

        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=False)
        self.progress.step += 1
        return total

    def tune(self, dev: Split) -> dict[str, float]:
        """Choose the model's thresholds on dev, and give the F1 that each reaches there."""
        model, reached = self.model.eval(), {}
        choices = [0.0] if model.paper else THRESHOLDS
        with self.autocast:
            found = list(model.predict(dev.events, threshold=min(choices)))
        gold = [score.argument_key(e, a) for _, e in dev.events for a in e.arguments]
        scored = [(score.argument_key(e, a), a.score) for e in found for a in e.arguments]
        model.thresholds["argument"], reached["dev_f1"] = best_threshold(gold, scored, choices)
        if self.finds_triggers:
            complete = [document for document in dev.documents if document.complete]
            with self.autocast:
                events = model.find_triggers(complete, min(choices))
            gold = [score.trigger_key(d, e) for d in complete for e in d.events]
            scored = [(score.trigger_key(d, e), probability(odds)) for d, e, odds in events]
            model.thresholds["trigger"], reached["dev_trigger_f1"] = best_threshold(gold, scored, choices)
        return reached

    def save(self, path: Path) -> None:
        tensors = {f"model/{name}": weight for name, weight in self.model.state_dict().items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": moment for name, moment in moments.items()}
        store.save_tensors(path, tensors, vars(self.progress))

    def restore(self, path: Path) -> None:
        tensors, progress = store.load_tensors(path)
        groups: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            owner, name = key.split("/")
            groups.setdefault(owner, {})[name] = tensor.clone()  # not mapped to a file that will be replaced
        self.model.load_state_dict(groups.pop("model"))
        moments = {int(index): state for index, state in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.progress = Progress(**progress)

    def fit(self, dev: Split, folder: Path) -> Progress:
        """Train from the folder's checkpoint, if any, and leave the best epoch on dev as its model."""
        checkpoint = folder / store.CHECKPOINT
        if checkpoint.exists():
            self.restore(checkpoint)
            console.note(f"Resuming at step {self.progress.step} of {self.steps}.")
        progress, saved = self.progress, time.monotonic()
        began = saved - progress.seconds
        bar = tqdm(desc="Training", total=self.steps, initial=progress.step, unit="step", smoothing=0.02)
        with bar:
            for epoch in range(progress.step // self.per_epoch, self.recipe.epochs):
                for events, passages in self.plan(epoch)[progress.step % self.per_epoch :]:
                    progress.loss += self.step(events, passages).item()
                    if not math.isfinite(progress.loss):
                        raise ValueError("Training diverged. Try another --seed, or --dtype float32.")
                    bar.update()
                    if progress.step % self.per_epoch == 0:
                        with tqdm.external_write_mode():
                            self.end_epoch(dev, folder)
                    progress.seconds = time.monotonic() - began
                    if time.monotonic() - saved > SAVE_EVERY or progress.step % self.per_epoch == 0:
                        self.save(checkpoint)
                        saved = time.monotonic()
        return progress

    def end_epoch(self, dev: Split, folder: Path) -> None:
        history = self.progress.history
        entry = {"epoch": len(history) + 1, "loss": self.progress.loss / self.per_epoch, **self.tune(dev)}
        if all(entry["dev_f1"] >= earlier["dev_f1"] for earlier in history):
            store.save_tensors(folder / "model.safetensors", self.model.state_dict(), self.model.thresholds)
        history.append(entry)
        self.progress.loss = 0.0
        found = f", trigger F1 {entry['dev_trigger_f1']:.1f}" if self.finds_triggers else ""
        console.note(
            f"Epoch {entry['epoch']}: loss {entry['loss']:.3f}, dev Span F1 {entry['dev_f1']:.1f}{found}"
        )


def best_threshold(
    gold: list[Hashable], scored: list[tuple[Hashable, float]], choices: list[float]
) -> tuple[float, float]:
    """The choice, in log-odds, that gives the best F1, and that F1."""
    f1 = {t: score.f1(gold, (item for item, p in scored if p > probability(t)))["f1"] for t in choices}
    return max(f1.items(), key=lambda pair: pair[1])
