"""Events -> the input sequence of the paper's section 2.1 -> padded tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

import bert
import scprg
from data import Document, Event, Ontology, Span
from scprg import Indices

MOST_PIECES = 16  # of one word, so that a page-long "word" cannot fill the encoder


@dataclass(frozen=True)
class Layout:
    """How a run reads a document. It is fixed in training and saved with the run."""

    format: str
    context: int  # words on each side of the trigger
    longest_span: int  # in tokens
    excluded: tuple[str, ...]  # words that no candidate span holds
    role_tokens: bool


@dataclass
class Example:
    """One event as the model sees it. Words are numbered from `offset` in the document."""

    ids: list[int]
    offset: int
    starts: Indices  # position in ids of each word's first token
    ends: Indices  # and of its last
    trigger: int
    roles: list[str]
    role_at: list[int]
    first: Indices  # each candidate span's first word
    last: Indices  # and its last

    def span(self, candidate: int) -> Span:
        """Where a candidate is in the document."""
        return self.offset + int(self.first[candidate]), self.offset + int(self.last[candidate]) + 1


class Vocabulary:
    """The tokenizer's ids, and after them a marker for the trigger, each event type and each role."""

    def __init__(self, tokenizer: bert.Tokenizer, ontology: Ontology, layout: Layout, size: int) -> None:
        self.tokenizer, self.ontology, self.layout = tokenizer, ontology, layout
        self.types = {kind.casefold(): kind for kind in ontology}
        roles = {role.casefold(): role for roles in ontology.values() for role in roles}
        self.role_index = {role: index for index, role in enumerate(roles, start=1)}  # 0 is "none"
        self.trigger_marker = size - len(ontology) - len(roles) - 1
        self.type_marker = {kind: self.trigger_marker + 1 + i for i, kind in enumerate(ontology)}
        self.role_marker = {role: size - len(roles) + i for i, role in enumerate(roles)}
        self.names = {self.type_marker[kind]: self.spell(kind) for kind in ontology}
        self.names |= {self.role_marker[key]: self.spell(role) for key, role in roles.items()}

    def pieces(self, words: Sequence[str]) -> list[list[int]]:
        return [self.tokenizer.pieces(word[:200])[:MOST_PIECES] for word in words]

    def spell(self, name: str) -> list[int]:
        """Justice.ArrestJail.Unspecified -> the ids of "justice arrest jail"."""
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace(".n/a", ""))
        words = [word for word in dict.fromkeys(words) if word != "unspecified"] or [name]
        return [piece for word in self.pieces(words) for piece in word][:MOST_PIECES]

    def marked(self, marker: int) -> list[int]:
        return [marker, *self.names[marker], marker]

    def example(self, document: Document, event: Event) -> Example | None:
        """None for a type that the ontology lacks. Only the event's type and trigger are read."""
        kind = self.types.get(event.type.casefold())
        if kind is None:
            return None
        layout, sep = self.layout, self.tokenizer.sep
        offset = max(0, event.trigger[0] - layout.context)
        stop = min(event.trigger[1], event.trigger[0] + layout.context) + layout.context
        words = document.words[offset:stop]
        left, right = event.trigger[0] - offset, min(event.trigger[1], stop) - offset
        pieces = self.pieces(words)

        ids = [self.tokenizer.cls, *self.marked(self.type_marker[kind]), sep]
        starts = []
        for index, word in enumerate(pieces):
            ids += [self.trigger_marker] * (index == left)
            starts.append(len(ids))
            ids += word + [self.trigger_marker] * (index == right - 1)
        ids.append(sep)
        roles, role_at = list(self.ontology[kind]), []
        if layout.role_tokens:
            for role in roles:
                role_at.append(len(ids))
                ids += self.marked(self.role_marker[role.casefold()])
            ids.append(sep)
        role_at.insert(0, len(ids) - 1)  # the last [SEP] stands for "none"

        sizes = np.array([len(word) for word in pieces])
        excluded = np.array([word in layout.excluded for word in words])
        sentence = np.array(document.sentence[offset:stop])
        first, last = scprg.candidates(sizes, sentence, excluded, layout.longest_span)
        ends, trigger = starts + sizes - 1, starts[left] - 1
        return Example(ids, offset, np.array(starts), ends, trigger, roles, role_at, first, last)

    def batch(self, examples: Sequence[Example], device: torch.device) -> scprg.Batch:
        ids, mask = pad([e.ids for e in examples])
        is_word = np.zeros(ids.shape, dtype=bool)
        for row, e in zip(is_word, examples, strict=True):
            row[e.starts[0] : e.ends[-1] + 1] = True
        roles, is_role = pad([[0, *(self.role_index[role.casefold()] for role in e.roles)] for e in examples])
        first, is_span = pad([e.starts[e.first] for e in examples], fill=1)
        tensors = {
            "ids": ids,
            "mask": mask,
            "is_word": torch.from_numpy(is_word) & (ids != self.trigger_marker),
            "trigger": torch.tensor([e.trigger for e in examples]),
            "roles": roles,
            "role_at": pad([e.role_at for e in examples])[0],
            "is_role": is_role,
            "first": first,
            "last": pad([e.ends[e.last] for e in examples], fill=1)[0],
            "is_span": is_span,
        }
        return scprg.Batch(**{name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()})


def gold(examples: Sequence[Example], events: Sequence[Event], batch: scprg.Batch) -> scprg.Gold:
    """The labels of a batch. An argument that is no candidate is not added as one."""
    roles = np.zeros((*batch.first.shape, batch.roles.size(1)), dtype=bool)
    boundaries = np.full((*batch.ids.shape, 2), -1, dtype=np.float32)
    for b, (e, event) in enumerate(zip(examples, events, strict=True)):
        boundaries[b, e.starts, 0] = boundaries[b, e.ends, 1] = 0
        names = [role.casefold() for role in e.roles]
        for argument in event.arguments:
            first, last = argument.span[0] - e.offset, argument.span[1] - 1 - e.offset
            if first >= 0 and last < len(e.starts):
                boundaries[b, e.starts[first], 0] = boundaries[b, e.ends[last], 1] = 1
                span = np.flatnonzero((e.first == first) & (e.last == last))
                roles[b, span, 1 + names.index(argument.role.casefold())] = True
    tensors = (torch.from_numpy(x).to(batch.ids.device, non_blocking=True) for x in (roles, boundaries))
    return scprg.Gold(*tensors)


def pad(rows: Sequence[ArrayLike], fill: int = 0) -> tuple[Tensor, Tensor]:
    """Rows of different lengths -> values [B, N], and a mask that is True on the real ones."""
    lengths = np.array([np.size(row) for row in rows])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    values = np.full(mask.shape, fill, dtype=np.int64)
    values[mask] = np.concatenate(rows)
    return torch.from_numpy(values), torch.from_numpy(mask)


def by_length(lengths: dict[int, int], tokens: int) -> Iterator[list[int]]:
    """Group indices of like length, up to `tokens` with padding, so that little of a batch is padding."""
    group: list[int] = []
    for index in sorted(lengths, key=lengths.__getitem__):
        if group and (len(group) + 1) * lengths[index] > tokens:
            yield group
            group = []
        group.append(index)
    if group:
        yield group
