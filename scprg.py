"""SCPRG: who did what to whom in a document (Liu, Cheng, Zeng and Qu, Findings of ACL 2023).

    model = scprg.train(data.read("train.jsonl"), epochs=7)
    found = list(model.predict(data.read("dev.jsonl")))

Given an event's type and trigger, every short span of the text is scored for each role of that type.
The idea is to reuse the encoder's attention: what both a span and the trigger attend to is a clue. Taken
over the words that is STCP, and over the roles RLIG.

SCPRG.forward tells the paper's story (Eq. 1-9), and the losses follow it (Eq. 7, 10, 11). Then come
its input (section 2.1), decoding, and `train`. "Departure" marks where we leave the paper's text, and
"Ours" what the paper does not have.

Axes: B events, T tokens, D width, S candidate spans, R "none" and the roles of an event, N any rows.
"""

if __name__ == "__main__":  # before the imports, so that --help and --score need not wait for torch
    from eventlens.extract.cli import main

    raise SystemExit(main())

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

import bert
from data import Argument, Document, Event, InputError, Ontology, Span, infer_ontology

type Indices = NDArray[np.int64]
NEVER = -1e4  # a logit with no probability left, and no infinity to turn into NaN
FAR = 8  # spans over 2^7 tokens from the trigger are all just far
MOST_PIECES = 16  # of one word, so that a page-long "word" cannot fill the encoder
LARGE = 3000  # training events, from which a few epochs are enough


@dataclass(frozen=True)
class Config:
    roles: int  # in the whole ontology
    longest_span: int = 8  # in tokens
    stcp: bool = True
    rlig: bool = True
    pooling: str = "sum"  # or "softmax"; see normalise
    offsets: bool = False  # Ours; see classify
    matching: bool = False  # Ours; see classify
    classifier_width: int = 256
    length_width: int = 32
    dropout: float = 0.0  # in the classifier
    capped: bool = False  # a role takes no more spans than its count in the ontology


@dataclass
class Output:
    logits: Tensor  # [B, S, R] Eq. 9, before its softmax
    boundaries: Tensor  # [B, T, 2] logits of P^s and P^e in Eq. 7
    clues: Tensor | None  # [B, S, T] p^c of Eq. 3
    spans: Tensor  # [B, S, D] s of Eq. 5
    hidden: Tensor  # [B, T, D] H^s of Eq. 1

    @property
    def margins(self) -> Tensor:
        """[B, S, R - 1] log-odds of each role against "none"."""
        return self.logits[..., 1:] - self.logits[..., :1]


class SCPRG(nn.Module):
    def __init__(self, encoder: bert.Bert, config: Config) -> None:
        super().__init__()
        self.encoder, self.config = encoder, config
        d = encoder.config.width
        self.w1 = nn.Linear((1 + config.stcp + config.rlig) * d, d)  # Eq. 5. Departure: each W has a bias
        self.w_start, self.w_end = nn.Linear(d, d), nn.Linear(d, d)  # Eq. 6
        pooled = config.stcp or config.rlig
        self.w2, self.w3 = nn.Linear((1 + pooled) * d, d), nn.Linear((1 + pooled) * d, d)
        self.w_s = nn.Linear(3 * d, d)
        self.w4, self.w5 = nn.Linear(d, 1), nn.Linear(d, 1)  # Eq. 7
        self.length = nn.Embedding(config.longest_span, config.length_width)  # Eq. 8
        self.ffn = nn.Linear(5 * d + config.length_width, config.classifier_width)  # Eq. 9
        self.offset = nn.Embedding(2 * FAR + 1, config.classifier_width) if config.offsets else None
        self.classifier = nn.Linear(config.classifier_width, 1 + config.roles)
        self.query = nn.Parameter(torch.zeros(config.classifier_width, d)) if config.matching else None
        # Nearly every span is no argument. Starting there saves the first steps from learning it.
        nn.init.constant_(self.classifier.bias[:1], 5.0)

    def forward(self, batch: Batch) -> Output:
        config = self.config
        hidden, attention = self.encode(batch)  # Eq. 1: [B, T, D] and [B, T, T]
        position, first, last = torch.arange(hidden.size(1), device=hidden.device), batch.first, batch.last
        inside = (first[..., None] <= position) & (position <= last[..., None]) & batch.is_word[:, None]
        mean = inside.to(attention.dtype) / inside.sum(-1, keepdim=True).clamp(min=1)  # [B, S, T]
        is_role = torch.zeros_like(batch.is_word).scatter(1, batch.role_at, batch.is_role)  # [B, T]

        from_span = mean @ attention  # Eq. 2: [B, S, T]
        from_trigger = rows(attention, batch.trigger[:, None])  # [B, 1, T]
        both, parts, clues = from_span * from_trigger, [(mean, hidden)], None
        if config.stcp:  # span-trigger-based contextual pooling
            clues = self.normalise(both, batch.is_word)
            parts.append((clues, hidden))  # Eq. 3: c = p^c H^w
        if config.rlig:  # role-based latent information guidance
            guidance = self.normalise(both.take_along_dim(batch.role_at[:, None], dim=2), batch.is_role)
            parts.append((guidance, rows(hidden, batch.role_at)))  # Eq. 4: r = p^r H^r
        s = linear_of_parts(self.w1, parts).tanh()  # Eq. 5: tanh(W_1 [mean; c; r]), [B, S, D]

        start, end = self.w_start(hidden), self.w_end(hidden)  # H^start and H^end: [B, T, D]
        edges = torch.cat([self.w4(start), self.w5(end)], -1).float()  # for Eq. 7, before any pooling
        if config.stcp or config.rlig:
            # Departure: as in the released code, p comes from one token's attention, not the whole span's.
            words_and_roles = (batch.is_word & config.stcp) | (is_role & config.rlig)
            p = self.normalise(attention * from_trigger, words_and_roles)
            start, end = torch.cat([start, p @ start], -1), torch.cat([end, p @ end], -1)
        start, end = self.w2(start).tanh(), self.w3(end).tanh()  # Eq. 6
        s_tilde = linear_of_parts(self.w_s, [(first, start), (None, s), (last, end)])  # W^s [start; s; end]
        return Output(self.classify(batch, hidden, s_tilde, start, end), edges, clues, s, hidden)

    def classify(self, batch: Batch, hidden: Tensor, s: Tensor, start: Tensor, end: Tensor) -> Tensor:
        """The spans' s~ [B, S, D], and the tokens' start and end of Eq. 6 [B, T, D] -> logits [B, S, R]."""
        t = rows(hidden, batch.trigger[:, None]).to(s.dtype).expand_as(s)  # the left <t>
        e = hidden[:, 1:2].to(s.dtype).expand_as(s)  # the left <e>
        length = self.length((batch.last - batch.first).clamp(max=self.config.longest_span - 1)).to(s.dtype)
        x = self.ffn(torch.cat([s, t, (t - s).abs(), t * s, e, length], -1))  # Eq. 8
        if self.offset:  # Ours: on which side of the trigger the span is, and how far, in powers of two
            nearest = batch.trigger[:, None].clamp(batch.first, batch.last)  # [B, S] of the span's tokens
            offset = nearest - batch.trigger[:, None]
            bucket = offset.sign() * (offset.abs() + 1).log2().ceil().clamp(max=FAR).long()
            x = x + self.offset(FAR + bucket) / 2  # halved, to start gently
        x = F.dropout(F.gelu(x), self.config.dropout, self.training)
        # Eq. 9. Departure: as in the released code, only the roles of the event's own type compete.
        logits = self.classifier(x).float().take_along_dim(batch.roles[:, None], dim=2)
        if self.query is not None:
            # Ours, matching: Eq. 9 has one fixed vector for a role, but the role's marker has read this text.
            # So it scores the whole span too, and the span's two ends as in question answering.
            roles = rows(hidden, batch.role_at)  # H^r: [B, R, D]
            whole = x @ F.linear(roles, self.query).mT  # [B, S, R]
            ends = rows(start @ roles.mT, batch.first) + rows(end @ roles.mT, batch.last)  # [B, S, R]
            # Each is a sum of hundreds of products, so it is scaled down, as attention's scores are.
            logits = logits + whole.float() / 4 + ends.float() * hidden.size(-1) ** -0.5
        return logits.masked_fill(~batch.is_role[:, None], NEVER)

    def normalise(self, product: Tensor, allowed: Tensor) -> Tensor:
        """The weights p of Eq. 3, 4 and 6: product [B, N, T] over the keys allowed [B, T] -> [B, N, T].

        Departure: the paper prints a softmax, but products of attention weights are so small that their
        softmax is flat. The released code divides by the sum, and so do we unless asked.
        """
        if self.config.pooling == "softmax":
            return product.masked_fill(~allowed[:, None], NEVER).softmax(-1)
        product = product * allowed[:, None]
        return product / product.sum(-1, keepdim=True).clamp(min=1e-12)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Eq. 1, role-interactive encoding: H^s [B, T, D], and the last layer's attention [B, T, T]."""
        if batch.ids.size(1) <= self.encoder.config.max_tokens:
            out = self.encoder(batch.ids, batch.mask, attention_layers=[-1])
            return out.hidden, out.attention[0].mean(1)  # the mean over heads of Eq. 2 and 4
        each = map(self.encode_windows, batch.ids, batch.mask, batch.is_word, strict=True)
        hidden, attention = zip(*each, strict=True)
        return torch.stack(hidden), torch.stack(attention)

    def encode_windows(self, ids: Tensor, mask: Tensor, is_word: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 1 for one sequence [T] that is too long for the encoder: the mean over overlapping windows."""
        frame = mask & ~is_word  # the type, the trigger's markers and the roles are in every window
        words, room = int(is_word.sum()), self.encoder.config.max_tokens - int(frame.sum())
        if room < 4:
            raise InputError("An event type's roles alone fill the encoder. Give it fewer or shorter roles.")
        windows = 1 + max(0, math.ceil((words - room) / (0.75 * room)))
        rank = is_word.cumsum(0) - 1
        hidden = torch.zeros(len(ids), self.encoder.config.width, device=ids.device)
        attention = torch.zeros(len(ids), len(ids), device=ids.device)
        visits = torch.zeros(len(ids), 1, device=ids.device)
        for start in np.linspace(0, max(0, words - room), windows).round().astype(int).tolist():
            at = (frame | is_word & (rank >= start) & (rank < start + room)).nonzero()[:, 0]
            out = self.encoder(ids[None, at], attention_layers=[-1])
            hidden[at] += out.hidden[0]
            attention[at[:, None], at] += out.attention[0][0].mean(0)
            visits[at] += 1
        visits = visits.clamp(min=1)  # padding has none
        return (hidden / visits).to(out.hidden.dtype), (attention / visits).to(out.attention[0].dtype)


def linear_of_parts(linear: nn.Linear, parts: Sequence[tuple[Tensor | None, Tensor]]) -> Tensor:
    """W [a; b; c] for each span, [B, S, D], where a part (p, H) is weights p @ H, rows H[p], or just H.

    W [a; b; c] = W_a a + W_b b + W_c c, and W_a (p H) = p (W_a H). A text has several times more spans
    than tokens, so applying W to the tokens first saves an eighth of training.
    """
    total: Tensor = linear.bias
    for (p, h), w in zip(parts, linear.weight.chunk(len(parts), dim=1), strict=True):
        h = F.linear(h, w)
        total = total.to(h.dtype) + (h if p is None else p @ h if p.is_floating_point() else rows(h, p))
    return total


def rows(x: Tensor, index: Tensor) -> Tensor:
    """x [B, T, D] at the positions index [B, N] -> [B, N, D]."""
    offset = torch.arange(len(x), device=x.device)[:, None] * x.size(1)
    return F.embedding(index + offset, x.flatten(0, 1))


# The losses


@dataclass
class Gold:
    """What only the losses see."""

    roles: Tensor  # [B, S, R] True where the span fills the role
    boundaries: Tensor  # [B, T, 2] 1 where an argument starts (ends), 0 on other words, -1 inside a word


def boundary_loss(out: Output, gold: Gold) -> Tensor:
    """Eq. 7: is this word the first of an argument, and is it the last?"""
    each = F.binary_cross_entropy_with_logits(out.boundaries, gold.boundaries.clamp(min=0), reduction="none")
    return (each * (gold.boundaries >= 0)).sum()


def focal_loss(out: Output, batch: Batch, gold: Gold, alpha: float = 10, gamma: float = 2) -> Tensor:
    """Eq. 10, with one label for each span. Departure: alpha favours the roles, as in the released code."""
    label = gold.roles.byte().argmax(-1)  # [B, S] the span's first role, or 0 for "none"
    log_p = -F.cross_entropy(out.logits.mT, label, reduction="none")
    return -(torch.where(label > 0, alpha, 1) * (1 - log_p.exp()) ** gamma * log_p * batch.is_span).sum()


def ranking_loss(out: Output, batch: Batch, gold: Gold) -> Tensor:
    """Ours, in place of Eq. 10: for each role, push its gold spans above "none" and all others below.

    Unlike one label for each span, this lets a span fill two roles. The log-sum-exp is a soft maximum,
    so the hundreds of easy spans count for nothing, as in the focal loss.
    """
    is_gold = gold.roles[..., 1:]  # [B, S, R - 1]
    too_low = (-out.margins).masked_fill(~is_gold, NEVER).logsumexp(1)
    too_high = out.margins.masked_fill(is_gold | ~batch.is_span[..., None], NEVER).logsumexp(1)
    return (F.softplus(too_low) + F.softplus(too_high)).sum()


def loss(out: Output, batch: Batch, gold: Gold, focal: bool, boundary_weight: float = 0.1) -> Tensor:
    """Eq. 11, as a mean over the events. Only --preset paper is `focal`."""
    classification = focal_loss(out, batch, gold) if focal else ranking_loss(out, batch, gold)
    return (classification + boundary_weight * boundary_loss(out, gold)) / len(batch.ids)


# The input (section 2.1), with markers in <>:
# [CLS] <e> type <e> [SEP] words <t> trigger <t> words [SEP] <r1> role <r1> <r2> role <r2> [SEP]


@dataclass(frozen=True)
class Layout:
    """How a model reads a document. It is fixed in training."""

    format: str
    context: int  # words on each side of the trigger
    longest_span: int  # in tokens
    excluded: tuple[str, ...]  # words that no candidate span holds
    role_tokens: bool


@dataclass
class Example:
    """One event as the model sees it. Words are numbered from `offset` in the document."""

    type: str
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


@dataclass
class Batch:
    """What the model sees of B events. No field depends on a gold argument."""

    ids: Tensor  # [B, T] the input
    mask: Tensor  # [B, T] True on real tokens
    is_word: Tensor  # [B, T] True on the document's own tokens
    trigger: Tensor  # [B] position of the left <t>
    roles: Tensor  # [B, R] index of each role in the ontology, from 1; 0 is "none", and comes first
    role_at: Tensor  # [B, R] position of each role's left marker, and of the last [SEP] for "none"
    is_role: Tensor  # [B, R] False on padding
    first: Tensor  # [B, S] position of each span's first token
    last: Tensor  # [B, S] and of its last
    is_span: Tensor  # [B, S] False on padding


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
        self.marked = {marker: [marker, *name, marker] for marker, name in self.names.items()}

    def pieces(self, words: Sequence[str]) -> list[list[int]]:
        return [self.tokenizer.pieces(word[:200])[:MOST_PIECES] for word in words]

    def spell(self, name: str) -> list[int]:
        """Justice.ArrestJail.Unspecified -> the ids of "justice arrest jail"."""
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace(".n/a", ""))
        words = [word for word in dict.fromkeys(words) if word != "unspecified"] or [name]
        return [piece for word in self.pieces(words) for piece in word][:MOST_PIECES]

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

        ids = [self.tokenizer.cls, *self.marked[self.type_marker[kind]], sep]
        starts = []
        for index, word in enumerate(pieces):
            if index == left:  # Departure: the trigger is marked, as in the released code
                ids.append(self.trigger_marker)
            starts.append(len(ids))
            ids += word
            if index == right - 1:
                ids.append(self.trigger_marker)
        ids.append(sep)
        roles, role_at = list(self.ontology[kind]), []
        if layout.role_tokens:
            for role in roles:
                role_at.append(len(ids))
                ids += self.marked[self.role_marker[role.casefold()]]
            ids.append(sep)
        role_at.insert(0, len(ids) - 1)  # the last [SEP] stands for "none"

        sizes = np.array([len(word) for word in pieces])
        excluded = np.array([word in layout.excluded for word in words])
        sentence = np.array(document.sentence[offset:stop])
        first, last = candidates(sizes, sentence, excluded, layout.longest_span)
        ends, trigger = starts + sizes - 1, starts[left] - 1
        return Example(kind, ids, offset, np.array(starts), ends, trigger, roles, role_at, first, last)

    def batch(self, examples: Sequence[Example], device: torch.device) -> Batch:
        ids, mask = pad([e.ids for e in examples])
        is_word = torch.zeros_like(mask)
        for row, e in zip(is_word, examples, strict=True):
            row[e.starts[0] : e.ends[-1] + 1] = True
        roles, is_role = pad([[0, *(self.role_index[role.casefold()] for role in e.roles)] for e in examples])
        first, is_span = pad([e.starts[e.first] for e in examples], fill=1)
        last, _ = pad([e.ends[e.last] for e in examples], fill=1)
        role_at, _ = pad([e.role_at for e in examples])
        is_word, trigger = is_word & (ids != self.trigger_marker), torch.tensor([e.trigger for e in examples])
        fields = ids, mask, is_word, trigger, roles, role_at, is_role, first, last, is_span
        return Batch(*(tensor.to(device) for tensor in fields))


def candidates(
    pieces: Indices, sentence: Indices, excluded: NDArray[np.bool_], longest: int
) -> tuple[Indices, Indices]:
    """Argument-impossible span exclusion (section 2.2): the first and last word of each span worth scoring.

    For each word: its number of tokens, its sentence, and whether it is a mark, such as a comma, that no
    argument holds. Departure: spans are of whole words, since no argument ends inside one, and lie in one
    sentence, as in the released code.
    """
    first = np.arange(len(pieces)).repeat(longest)
    last = first + np.tile(np.arange(longest), len(pieces))
    first, last = first[last < len(pieces)], last[last < len(pieces)]
    tokens, marks = np.append(0, pieces.cumsum()), np.append(0, excluded.cumsum())
    short = (tokens[last + 1] - tokens[first] <= longest) | (first == last)
    keep = short & (sentence[first] == sentence[last]) & (marks[last + 1] == marks[first])
    return first[keep], last[keep]


def gold(examples: Sequence[Example], events: Sequence[Event], batch: Batch) -> Gold:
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
    return Gold(*(torch.from_numpy(x).to(batch.ids.device) for x in (roles, boundaries)))


def pad(rows: Sequence[ArrayLike], fill: int = 0) -> tuple[Tensor, Tensor]:
    """Rows of different lengths -> values [B, N], and a mask that is True on the real ones."""
    lengths = np.array([np.size(row) for row in rows])
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    values = np.full(mask.shape, fill, dtype=np.int64)
    values[mask] = np.concatenate(rows)
    return torch.from_numpy(values), torch.from_numpy(mask)


def by_length(lengths: dict[int, int], tokens: int) -> Iterator[list[int]]:
    """Group indices of like length, up to `tokens` with padding, of which a 24th at most is padding."""
    group: list[int] = []
    for index in sorted(lengths, key=lengths.__getitem__):
        padding = sum(lengths[index] - lengths[other] for other in group)
        if group and ((len(group) + 1) * lengths[index] > tokens or padding > tokens / 24):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


# Decoding


class Model(nn.Module):
    """SCPRG and its vocabulary: documents in, arguments out."""

    def __init__(self, head: SCPRG, vocabulary: Vocabulary, paper: bool) -> None:
        super().__init__()
        self.scprg, self.vocabulary, self.paper = head, vocabulary, paper
        self.threshold = 0.0  # the log-odds against "none" that an argument needs

    @property
    def device(self) -> torch.device:
        return self.scprg.w1.weight.device

    @property
    def batch_tokens(self) -> int:
        """A CPU is fastest while a batch's activations fit in its cache; a GPU needs large batches."""
        return 1536 if self.device.type == "cpu" else 16384

    def predict(self, documents: Iterable[Document]) -> Iterator[Event]:
        """Each event with the arguments found for it, in order. Its own arguments are never read."""
        events = ((document, event) for document in documents for event in document.events)
        while chunk := list(islice(events, 512)):  # enough to leave little padding, and memory stays flat
            examples = {i: e for i, pair in enumerate(chunk) if (e := self.vocabulary.example(*pair))}
            found: dict[int, tuple[Argument, ...]] = {}
            for group in by_length({i: len(e.ids) for i, e in examples.items()}, self.batch_tokens):
                margins = self.read([examples[i] for i in group]).margins.cpu().numpy()
                found |= {i: self.decode(examples[i], rows) for i, rows in zip(group, margins, strict=True)}
            for i, (_, event) in enumerate(chunk):
                yield replace(event, arguments=found.get(i, ()))

    @torch.no_grad()
    def read(self, examples: Sequence[Example]) -> Output:
        return self.scprg(self.vocabulary.batch(examples, self.device))

    def decode(self, e: Example, margins: NDArray[np.float32]) -> tuple[Argument, ...]:
        """margins [S, R - 1] -> the arguments."""
        margins, found = margins[: len(e.first), : len(e.roles)], []
        if self.paper:  # each span takes its best label, unless that is "none"
            spans = np.flatnonzero(margins.max(1, initial=NEVER) > self.threshold)
            found = [(int(span), int(margins[span].argmax())) for span in spans]
        else:  # Ours, with ranking_loss: each role takes its best spans that do not overlap
            counts = self.vocabulary.ontology[e.type]
            for role, column in enumerate(margins.T.copy()):
                for _ in range(counts[e.roles[role]] if self.scprg.config.capped else len(column)):
                    if column.max(initial=NEVER) <= self.threshold:
                        break
                    found.append((best := int(column.argmax()), role))
                    column[(e.first <= e.last[best]) & (e.last >= e.first[best])] = NEVER
        return tuple(Argument(e.span(s), e.roles[r], probability(margins[s, r])) for s, r in sorted(found))


def probability(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


# Training


@dataclass(frozen=True)
class Recipe:
    model: str
    epochs: int
    batch: int
    rate: float  # the learning rate of the encoder
    head_rate: float  # and of everything else
    warmup: float = 0.1  # the share of the steps over which the rates rise; then they fall to zero
    context: int | None = None  # words read on each side of a trigger; None takes it from the training data
    paper: bool = False  # the paper's loss, decoding, dropout and classifier, and nothing of ours
    pooling: str = "sum"
    without: tuple[str, ...] = ()  # "stcp", "rlig", "ase"
    seed: int = 0
    dropout: float = 0.1  # of the encoder's hidden states
    matching: bool = False  # Ours; see SCPRG.classify


PRESETS = {
    "quick": Recipe("sentence-transformers/all-MiniLM-L6-v2", epochs=3, batch=16, rate=2e-4, head_rate=1e-3),
    "base": Recipe("FacebookAI/roberta-base", epochs=3, batch=16, rate=5e-5, head_rate=5e-4),
    "large": Recipe("FacebookAI/roberta-large", epochs=6, batch=16, rate=2e-5, head_rate=2e-4),
    "paper": Recipe("google-bert/bert-base-uncased", 50, 8, 3e-5, 1e-4, warmup=0.2, context=300, paper=True),
}


def train(documents: Sequence[Document], preset: str = "quick", device: str = "cpu", **changes: Any) -> Model:
    """`changes` are to the preset's Recipe."""
    recipe = choose_recipe(documents, preset, **changes)
    with torch.random.fork_rng():  # our seeds leave the caller's random numbers as they were
        model = build(recipe, documents, infer_ontology(documents)).to(device)
        for _ in steps(model, make_optimiser(model.scprg.encoder, model), recipe, documents):
            pass
    return model.eval()


def steps(
    model: Model,
    optimiser: torch.optim.Optimizer,
    recipe: Recipe,
    documents: Sequence[Document],
    bfloat16: bool = False,
    first_step: int = 0,
    extra_loss: Callable[[int], Tensor | None] = lambda step: None,
) -> Iterator[float]:
    """The training loop, which yields each step's loss. Only its number seeds a step, so it can resume."""
    pairs = [(e, event) for d in documents for event in d.events if (e := model.vocabulary.example(d, event))]
    lengths, per_epoch = [len(e.ids) for e, _ in pairs], math.ceil(len(pairs) / recipe.batch)
    total, batches = recipe.epochs * per_epoch, list[list[int]]()
    autocast = torch.autocast(model.device.type, torch.bfloat16, bfloat16)  # the weights stay in float32
    for step in range(first_step, total):
        epoch, index = divmod(step, per_epoch)
        if index == 0 or not batches:
            batches = shuffled(lengths, per_epoch, np.random.default_rng([recipe.seed, epoch]))
        torch.manual_seed(recipe.seed * 1_000_003 + step)
        rising, falling = (step + 1) / (recipe.warmup * total), (1 - step / total) / (1 - recipe.warmup)
        for group, rate in zip(optimiser.param_groups, (recipe.rate, recipe.head_rate), strict=True):
            group["lr"] = rate * min(rising, falling, 1)

        model.train()
        chosen, summed = batches[index], 0.0
        # Long inputs go through in parts, which bounds the memory. The gradient is the whole batch's.
        for part in by_length({i: lengths[i] for i in chosen}, model.batch_tokens * (3 if bfloat16 else 1)):
            examples, events = zip(*(pairs[i] for i in part), strict=True)
            batch = model.vocabulary.batch(examples, model.device)
            with autocast:
                out = model.scprg(batch)
            share = loss(out, batch, gold(examples, events, batch), recipe.paper) * len(part) / len(chosen)
            share.backward()
            summed += share.item()
        with autocast:
            extra = extra_loss(step)
        if extra is not None:
            (extra / len(chosen)).backward()
        nn.utils.clip_grad_norm_([p for group in optimiser.param_groups for p in group["params"]], 1.0)
        optimiser.step()
        optimiser.zero_grad()
        yield summed


def make_optimiser(encoder: bert.Bert, whole: nn.Module) -> torch.optim.AdamW:
    """Departure: AdamW with a rate of its own outside the encoder, as in the released code."""
    pretrained = set(encoder.parameters())
    groups = list(encoder.parameters()), [p for p in whole.parameters() if p not in pretrained]
    return torch.optim.AdamW([{"params": group} for group in groups], weight_decay=0.01, fused=True)


def shuffled(lengths: Sequence[int], count: int, random: np.random.Generator) -> list[list[int]]:
    """`count` batches in random order, each of like lengths. The noise varies who meets whom."""
    order = np.argsort(np.array(lengths) * random.uniform(0.97, 1.03, len(lengths)), kind="stable")
    groups = np.array_split(order, count)
    return [groups[index].tolist() for index in random.permutation(count)]


def choose_recipe(documents: Sequence[Document], preset: str, **changes: Any) -> Recipe:
    """The preset, fitted to the amount of data, and then the caller's changes."""
    recipe, events = PRESETS[preset], sum(len(document.events) for document in documents)
    if not any(event.arguments for document in documents for event in document.events):
        raise InputError("The training events have no arguments to learn from. See docs/data.md.")
    if events >= LARGE and not recipe.paper:  # a few hundred events gain nothing by it
        recipe = replace(recipe, matching=True)
    if events >= LARGE and preset == "quick" and "model" not in changes:  # twice the layers, for 600 steps
        epochs = changes.get("epochs", max(2, math.ceil(600 * recipe.batch / events)))
        recipe = replace(recipe, model="sentence-transformers/all-MiniLM-L12-v2", epochs=epochs)
        if epochs <= 2:  # dropout takes a tenth of a step, and so short a run gains nothing by it
            recipe = replace(recipe, rate=1.5e-4, dropout=0.0)
    elif not recipe.paper:  # up to 7 epochs to make 800 steps, then half batches, then up to 30 to make 120
        batch = recipe.batch if 7 * events >= 800 * recipe.batch else recipe.batch // 2
        per_epoch = math.ceil(events / batch)
        epochs = max(recipe.epochs, min(math.ceil(800 / per_epoch), 7), min(math.ceil(120 / per_epoch), 30))
        recipe = replace(recipe, batch=batch, epochs=epochs)
    elif documents[0].format == "wikievents":
        recipe = replace(recipe, epochs=100, warmup=0.05)
    return replace(recipe, **changes)


def choose_layout(recipe: Recipe, documents: Sequence[Document], tokenizer: bert.Tokenizer) -> Layout:
    """Ours: read far enough, and allow spans enough, for nearly all the arguments of the training data."""
    items = [(d.words[a.start : a.end], e, a) for d in documents for e in d.events for a in e.arguments]
    reach = [max(e.trigger[0] - a.start, a.end - e.trigger[1]) for _, e, a in items]
    tokens = [sum(len(tokenizer.pieces(word)) for word in words) for words, _, _ in items]
    kind = documents[0].format
    marks = [",", "!", "?", ":", "."] if kind == "rams" else [",", "!", "?", ":"]  # "U.S." may be four words
    if not recipe.paper:  # a mark is allowed if any argument holds it; in a large data set, 1 in 50
        enough = max(1, (len(items) - 1000) / 50)
        marks = [mark for mark in marks if sum(mark in words for words, _, _ in items) < enough]
    return Layout(
        format=kind,
        context=recipe.context or int(np.clip(np.quantile(reach, 0.97, method="higher"), 40, 1000)),
        longest_span=8 if recipe.paper else int(np.clip(np.quantile(tokens, 0.95, method="higher"), 8, 32)),
        excluded=() if "ase" in recipe.without else tuple(marks),
        role_tokens="rlig" not in recipe.without or recipe.matching,  # matching reads them too
    )


def build(recipe: Recipe, documents: Sequence[Document], ontology: Ontology, start: Any = None) -> Model:
    """An untrained model on the recipe's encoder, or on `start`: an encoder and its tokenizer."""
    name = recipe.model
    pretrained, tokenizer = start or (bert.Bert.from_pretrained(name), bert.Tokenizer.from_pretrained(name))
    words, layout = pretrained.words.weight.detach(), choose_layout(recipe, documents, tokenizer)
    if tokenizer.backend.get_vocab_size() > len(words):
        raise InputError(f"The tokenizer of {name} has ids past its word table. Use the model's own.")
    roles = len({role.casefold() for roles in ontology.values() for role in roles})
    size = len(words) + 1 + len(ontology) + roles
    vocabulary = Vocabulary(tokenizer, ontology, layout, size)

    torch.manual_seed(recipe.seed)
    table = torch.cat([words, torch.randn(size - len(words), words.size(1)) * words.std()])  # with markers
    for marker, spelt in vocabulary.names.items():  # Ours: a marker starts near its own name
        table[marker] = table[marker] / 2 + words[spelt].mean(0)
    rate = 0.1 if recipe.paper else 0.0  # of the dropout whose masks are the costliest to draw
    with torch.device("meta"):
        shape = replace(pretrained.config, vocabulary=size, dropout=recipe.dropout, attention_dropout=rate)
        encoder = bert.Bert(shape)
    encoder.load_state_dict(pretrained.state_dict() | {"words.weight": table}, assign=True)
    stcp, rlig = "stcp" not in recipe.without, "rlig" not in recipe.without
    config = Config(roles, layout.longest_span, stcp, rlig, recipe.pooling)
    config = replace(config, offsets=not recipe.paper, matching=recipe.matching)
    if recipe.paper:
        config = replace(config, classifier_width=words.size(1), dropout=rate)
    return Model(SCPRG(encoder, config), vocabulary, recipe.paper)
