"""SCPRG and the trigger head on one encoder, applied to documents."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import bert
import scprg
from data import Argument, Document, Event, Span
from eventlens import hardware
from eventlens.extract import batches, triggers
from eventlens.extract.batches import Example, Vocabulary

CHUNK = 512  # events sorted by length at a time: enough to leave little padding, and memory stays flat


def probability(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


class Model(nn.Module):
    def __init__(self, encoder: bert.Bert, head: scprg.Config, vocabulary: Vocabulary, paper: bool) -> None:
        super().__init__()
        hardware.keep_few_kernels()
        self.vocabulary, self.paper = vocabulary, paper
        self.scprg = scprg.SCPRG(encoder, head)
        self.triggers = None if paper else triggers.TriggerHead(encoder.config.width, len(vocabulary.types))
        # Log-odds, chosen on dev. There is none for triggers unless whole documents were labelled.
        self.thresholds = {"argument": 0.0}

    @property
    def device(self) -> torch.device:
        return self.scprg.w1.weight.device

    @property
    def batch_tokens(self) -> int:
        """A CPU is fastest while a batch's activations fit in its cache; a GPU needs large batches."""
        return 1536 if self.device.type == "cpu" else 16384

    def predict(
        self, events: Iterable[tuple[Document, Event]], threshold: float | None = None
    ) -> Iterator[Event]:
        """Each event with the arguments found for it, in order. Its own arguments are never read."""
        threshold = self.thresholds["argument"] if threshold is None else threshold
        events = iter(events)
        while chunk := list(islice(events, CHUNK)):
            examples = {i: e for i, pair in enumerate(chunk) if (e := self.vocabulary.example(*pair))}
            found = {}
            for group in batches.by_length({i: len(e.ids) for i, e in examples.items()}, self.batch_tokens):
                margins = self.read([examples[i] for i in group]).margins.cpu().numpy()
                for i, rows in zip(group, margins, strict=True):
                    found[i] = self.decode(examples[i], chunk[i][1], rows, threshold)
            for i, (_, event) in enumerate(chunk):
                yield replace(event, arguments=found.get(i, ()))

    @torch.no_grad()
    def read(self, examples: Sequence[Example]) -> scprg.Output:
        return self.scprg(self.vocabulary.batch(examples, self.device))

    def decode(
        self, e: Example, event: Event, margins: NDArray[np.float32], threshold: float
    ) -> tuple[Argument, ...]:
        margins = margins[: len(e.first), : len(e.roles)]
        if self.paper:
            found = scprg.decode(margins, threshold)
        else:
            most = self.vocabulary.ontology[self.vocabulary.types[event.type.casefold()]]
            found = scprg.decode_by_role(margins, threshold, e.first, e.last, list(most.values()))
        return tuple(Argument(e.span(s), e.roles[r], probability(margins[s, r])) for s, r in sorted(found))

    @torch.no_grad()
    def label_words(self, cores: Sequence[tuple[Document, Span]]) -> list[NDArray[np.float32]]:
        """The trigger head's logits [words, classes] for each stretch of words."""
        assert self.triggers
        encoder = self.scprg.encoder
        passages = [triggers.passage(self.vocabulary, *core, encoder.config.max_tokens) for core in cores]
        logits = {}
        for group in batches.by_length({i: len(p.ids) for i, p in enumerate(passages)}, self.batch_tokens):
            padded = self.triggers(encoder, [passages[i] for i in group]).cpu().numpy()
            for i, rows in zip(group, padded, strict=True):
                logits[i] = rows[: len(passages[i].at)]
        return [logits[i] for i in range(len(passages))]

    def type_triggers(self, document: Document, spans: Sequence[Span]) -> list[str]:
        """The likeliest type of each given trigger."""
        types = list(self.vocabulary.ontology)
        logits = self.label_words([(document, (start, start + 1)) for start, _ in spans])
        return [types[rows[0, triggers.FIRST_TYPE :].argmax()] for rows in logits]

    def find_triggers(
        self, documents: Sequence[Document], threshold: float
    ) -> list[tuple[Document, Event, float]]:
        """The events of each document, without arguments, and the log-odds of each."""
        types = list(self.vocabulary.ontology)
        logits = iter(self.label_words([(d, core) for d in documents for core in triggers.cores(d)]))
        found = []
        for document in (document for document in documents if document.words):
            whole = np.concatenate([next(logits) for _ in triggers.cores(document)])
            for span, kind, odds in triggers.decode(whole, threshold):
                found.append((document, Event(document.key, types[kind], span), odds))
        return found
