"""Finding triggers and their types, which the paper takes as given (its section 6).

One linear layer on SCPRG's encoder gives each word a label: the types whose triggers start there, and
those whose triggers go on through it. Most labels are plain: none, the rest of a trigger, or the start
of one type. Where triggers share words, each combination in the training data is a label too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import scprg
from data import Document, Event, Span
from scprg import Model

type Label = tuple[tuple[str, ...], tuple[str, ...]]  # in lower case
type Passage = tuple[list[int], list[int]]  # ids, and the position of the first token of each word to label
EVERY = ("",)  # in place of types: all the triggers that hold the word before
CORE, MARGIN = 96, 12  # words labelled in one passage, and words of context on each side of them
STEP_TOKENS = 600  # in a training step, at most: this head overfits sooner than SCPRG does


def cores(document: Document) -> list[Span]:
    return [(start, min(start + CORE, len(document.words))) for start in range(0, len(document.words), CORE)]


def passage(model: Model, document: Document, core: Span) -> Passage:
    offset, tokenizer = max(0, core[0] - MARGIN), model.vocabulary.tokenizer
    pieces = model.vocabulary.pieces(document.words[offset : core[1] + MARGIN])
    room = model.scprg.encoder.config.max_tokens - 2
    if sum(map(len, pieces)) > room:  # only in text that is hardly words
        pieces = [word[: max(1, room // len(pieces))] for word in pieces]
    starts = np.cumsum([1, *map(len, pieces)]).tolist()
    ids = [tokenizer.cls, *(piece for word in pieces for piece in word), tokenizer.sep]
    return ids, starts[core[0] - offset : core[1] - offset]


def labels_of(document: Document) -> list[Label]:
    starting, going_on = ([set[str]() for _ in document.words] for _ in range(2))
    for event in document.events:
        for word in range(*event.trigger):
            (starting if word == event.trigger[0] else going_on)[word].add(event.type.casefold())
    labels = []
    for word, (new, old) in enumerate(zip(starting, going_on, strict=True)):
        every = old and old == starting[word - 1] | going_on[word - 1]
        labels.append((tuple(sorted(new)), EVERY if every else tuple(sorted(old))))
    return labels


class TriggerHead(nn.Module):
    def __init__(self, model: Model, combinations: Sequence[Label]) -> None:
        super().__init__()
        self.types = model.vocabulary.types
        plain: list[Label] = [((), ()), ((), EVERY), *(((kind,), ()) for kind in self.types)]
        self.labels = list(dict.fromkeys([*plain, *combinations]))
        self.starts = np.array([bool(starting) for starting, _ in self.labels])
        self.linear = nn.Linear(model.scprg.encoder.config.width, len(self.labels))
        self.threshold: float | None = None  # log-odds, chosen on dev

    def forward(self, model: Model, passages: Sequence[Passage]) -> Tensor:
        """B passages -> logits [B, words, labels]."""
        ids, mask = (tensor.to(model.device) for tensor in scprg.pad([ids for ids, _ in passages]))
        at = scprg.pad([at for _, at in passages])[0].to(model.device)
        return self.linear(scprg.rows(model.scprg.encoder(ids, mask).hidden, at)).float()

    @torch.no_grad()
    def read(self, model: Model, passages: Sequence[Passage]) -> list[NDArray[np.float32]]:
        logits: dict[int, NDArray[np.float32]] = {}
        for group in scprg.by_length({i: len(p[0]) for i, p in enumerate(passages)}, model.batch_tokens):
            logits |= dict(zip(group, self(model, [passages[i] for i in group]).cpu().numpy(), strict=True))
        return [logits[i][: len(at)] for i, (_, at) in enumerate(passages)]

    def verdict(self, row: NDArray[np.float32]) -> tuple[tuple[str, ...], float]:
        """One word's logits -> the likeliest types to start there, and the probability that any does."""
        odds = float(np.logaddexp.reduce(row[self.starts]) - row[~self.starts].max())
        return self.labels[np.where(self.starts, row, -np.inf).argmax()][0], scprg.probability(odds)

    def name(self, model: Model, document: Document, spans: Sequence[Span]) -> Iterator[Event]:
        """Events of the likeliest types for given triggers."""
        logits = self.read(model, [passage(model, document, (start, start + 1)) for start, _ in spans])
        for span, (kinds, score) in zip(spans, (self.verdict(rows[0]) for rows in logits), strict=True):
            yield from (Event(document.key, self.types[kind], span, (), score) for kind in kinds)

    def decode(self, key: str, logits: Sequence[NDArray[np.float32]]) -> Iterator[Event]:
        """A document's logits [words, labels] -> its events, without arguments."""
        best, least = [self.labels[row.argmax()] for row in logits], scprg.probability(self.threshold or 0)
        for start, (kinds, score) in enumerate(map(self.verdict, logits)):
            if score > least and (best[start][0] or not best[start][1]):  # not just the rest of a trigger
                for kind in kinds:
                    end = start + 1
                    while end < len(best) and (best[end][1] == EVERY or kind in best[end][1]):
                        end += 1
                    yield Event(key, self.types[kind], (start, end), (), score)

    def find(self, model: Model, documents: Sequence[Document]) -> list[Document]:
        """The documents with the events found in them."""
        logits = iter(self.read(model, [passage(model, d, core) for d in documents for core in cores(d)]))
        rows = [[row for _ in cores(d) for row in next(logits)] for d in documents]
        return [replace(d, events=list(self.decode(d.key, x))) for d, x in zip(documents, rows, strict=True)]

    def lessons(self, model: Model, documents: Sequence[Document]) -> list[tuple[Passage, list[int]]]:
        """The passages of the documents whose events are all labelled, each with its words' labels."""
        row = {label: index for index, label in enumerate(self.labels)}
        targets = [(d, [row[label] for label in labels_of(d)]) for d in documents if d.complete]
        return [(passage(model, d, (a, b)), rows[a:b]) for d, rows in targets for a, b in cores(d)]

    def loss(self, model: Model, lessons: Sequence[tuple[Passage, list[int]]]) -> Tensor:
        target = scprg.pad([rows for _, rows in lessons], fill=-1)[0].to(model.device)
        logits = self(model, [text for text, _ in lessons])
        return F.cross_entropy(logits.mT, target, ignore_index=-1, reduction="sum")


def share(lengths: list[int], step: int, per_epoch: int, seed: int) -> list[int]:
    """Which passages a training step reads."""
    random = np.random.default_rng([seed, step // per_epoch, 1])
    group = scprg.shuffled(lengths, per_epoch, random)[step % per_epoch]
    return group and random.permutation(group)[: max(1, STEP_TOKENS // lengths[group[0]])].tolist()
