"""Finding triggers and their types, which the paper takes as given (its section 6).

One linear layer on SCPRG's encoder labels each word of a passage: no trigger, the rest of a trigger, or
the first word of a trigger of some type. A document whose events are all labelled is read in full. In any
other, only the labelled triggers teach anything, since the words around them may be triggers too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import bert
import scprg
from data import Document, Span
from eventlens.extract.batches import Vocabulary, pad

NONE, INSIDE, FIRST_TYPE = 0, 1, 2  # the classes
UNLABELLED = -100
CORE, MARGIN = 96, 12  # words labelled in one passage, and words of context on each side of them


@dataclass
class Passage:
    ids: list[int]
    at: list[int]  # position of the first token of each word to label


def cores(document: Document) -> Iterator[Span]:
    for start in range(0, len(document.words), CORE):
        yield start, min(start + CORE, len(document.words))


def passage(vocabulary: Vocabulary, document: Document, core: Span, max_tokens: int) -> Passage:
    offset = max(0, core[0] - MARGIN)
    pieces = vocabulary.pieces(document.words[offset : core[1] + MARGIN])
    if sum(map(len, pieces)) > max_tokens - 2:  # only in text that is hardly words
        pieces = [word[: max(1, (max_tokens - 2) // len(pieces))] for word in pieces]
    starts = np.cumsum([1, *map(len, pieces)]).tolist()
    ids = [vocabulary.tokenizer.cls, *(piece for word in pieces for piece in word), vocabulary.tokenizer.sep]
    return Passage(ids, starts[core[0] - offset : core[1] - offset])


def lessons(
    vocabulary: Vocabulary, document: Document, max_tokens: int
) -> Iterator[tuple[Passage, list[int]]]:
    """The passages that a training document gives, each with its words' classes."""
    if not document.events:  # more likely never labelled than free of events; WikiEvents has several
        return
    types = list(vocabulary.types)
    labels = [NONE] * len(document.words)
    for event in document.events:
        labels[event.trigger[0] + 1 : event.trigger[1]] = [INSIDE] * (event.trigger[1] - event.trigger[0] - 1)
    for event in document.events:
        labels[event.trigger[0]] = FIRST_TYPE + types.index(event.type.casefold())
    known = (
        cores(document) if document.complete else [(e.trigger[0], e.trigger[0] + 1) for e in document.events]
    )
    for core in known:
        yield passage(vocabulary, document, core, max_tokens), labels[core[0] : core[1]]


class TriggerHead(nn.Module):
    def __init__(self, width: int, types: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, FIRST_TYPE + types)

    def forward(self, encoder: bert.Bert, passages: Sequence[Passage]) -> Tensor:
        """B passages -> logits [B, words, classes]."""
        device = self.linear.weight.device
        ids, mask = (tensor.to(device) for tensor in pad([p.ids for p in passages]))
        at = pad([p.at for p in passages])[0].to(device)
        return self.linear(scprg.rows(encoder(ids, mask).hidden, at)).float()


def loss(logits: Tensor, labels: Sequence[list[int]]) -> Tensor:
    target = pad(labels, fill=UNLABELLED)[0].to(logits.device)
    return F.cross_entropy(logits.mT, target, ignore_index=UNLABELLED, reduction="sum")


def decode(logits: NDArray[np.float32], threshold: float) -> Iterator[tuple[Span, int, float]]:
    """A document's logits [words, classes] -> each trigger's span, type and log-odds of being one."""
    odds = torch.from_numpy(logits[:, FIRST_TYPE:]).logsumexp(1).numpy() - logits[:, :FIRST_TYPE].max(1)
    inside = logits.argmax(1) == INSIDE
    for start in np.flatnonzero((odds > threshold) & ~inside).tolist():
        end = start + 1
        while end < len(logits) and inside[end]:
            end += 1
        yield (start, end), int(logits[start, FIRST_TYPE:].argmax()), float(odds[start])
