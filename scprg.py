"""SCPRG: who did what to whom in a document (Liu, Cheng, Zeng and Qu, Findings of ACL 2023).

Given an event's type and trigger, every short span of the text is scored for each role of that type.
The idea is to reuse the encoder's attention: what both a span and the trigger attend to is a clue. Taken
over the words that is STCP, and over the roles RLIG.

The input, which Vocabulary.example in eventlens/extract/batches.py builds, has markers in <>:

    [CLS] <e> type <e> [SEP] words <t> trigger <t> words [SEP] <r1> role <r1> <r2> role <r2> [SEP]

Read in order, beside section 2 of the paper: Batch, candidates (span exclusion), SCPRG.forward and the
methods that it calls (Eq. 1-6, 8, 9), the losses (Eq. 7, 10, 11), decode. "Departure" marks where we
leave the paper's text, and "Ours" what the paper does not have. The equations are computed for all spans
at once; tests/test_scprg.py writes them span by span and proves the two equal.

Axes: B events, T tokens, D width, S candidate spans, R "none" and the roles of an event, F the
classifier's hidden width, N and K any rows and columns.
"""

if __name__ == "__main__":  # before the imports, so that --help and --score need not wait for torch
    from eventlens.extract.cli import main

    raise SystemExit(main())

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from bert import Bert

Indices = NDArray[np.int64]
NEVER = -1e4  # a logit with no probability left, and no infinity to turn into NaN
FAR = 8  # spans over 2^7 tokens from the trigger are all just far


@dataclass(frozen=True)
class Config:
    roles: int  # in the whole ontology
    longest_span: int = 8  # in tokens
    stcp: bool = True
    rlig: bool = True
    pooling: str = "sum"  # or "softmax"; see normalise
    offsets: bool = False  # Ours; see classify
    classifier_width: int = 256
    length_width: int = 32


@dataclass
class Batch:
    """What the model sees of B events. No field depends on a gold argument."""

    ids: Tensor  # [B, T] the input
    mask: Tensor  # [B, T] True on real tokens
    is_word: Tensor  # [B, T] True on the document's own tokens
    trigger: Tensor  # [B] position of the left <t>. Departure: the trigger is marked, as in the released code
    roles: Tensor  # [B, R] index of each role in the ontology, from 1; 0 is "none", and comes first
    role_at: Tensor  # [B, R] position of each role's left marker, and of the last [SEP] for "none"
    is_role: Tensor  # [B, R] False on padding
    first: Tensor  # [B, S] position of each span's first token
    last: Tensor  # [B, S] and of its last
    is_span: Tensor  # [B, S] False on padding


@dataclass
class Gold:
    """What only the losses see."""

    roles: Tensor  # [B, S, R] True where the span fills the role
    boundaries: Tensor  # [B, T, 2] 1 where an argument starts (ends), 0 on other words, -1 inside a word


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


def rows(x: Tensor, index: Tensor) -> Tensor:
    """x [B, T, D] at the positions index [B, N] -> [B, N, D]."""
    offset = torch.arange(len(x), device=x.device)[:, None] * x.size(1)
    return F.embedding(index + offset, x.flatten(0, 1))


class SCPRG(nn.Module):
    def __init__(self, encoder: Bert, config: Config) -> None:
        super().__init__()
        self.encoder, self.config = encoder, config
        d = encoder.config.width
        self.w1 = nn.Linear((1 + config.stcp + config.rlig) * d, d)  # Eq. 5
        self.w_start, self.w_end = nn.Linear(d, d), nn.Linear(d, d)  # Eq. 6
        pooled = config.stcp or config.rlig
        self.w2, self.w3 = nn.Linear((1 + pooled) * d, d), nn.Linear((1 + pooled) * d, d)
        self.w_s = nn.Linear(3 * d, d)
        self.w4, self.w5 = nn.Linear(d, 1), nn.Linear(d, 1)  # Eq. 7
        self.length = nn.Embedding(config.longest_span, config.length_width)  # Eq. 8
        self.ffn = nn.Linear(5 * d + config.length_width, config.classifier_width)  # Eq. 9
        self.offset = nn.Embedding(2 * FAR + 1, config.classifier_width) if config.offsets else None
        self.classifier = nn.Linear(config.classifier_width, 1 + config.roles)
        # Nearly every span is no argument. Starting there saves the first steps from learning it.
        nn.init.constant_(self.classifier.bias[:1], 5.0)

    def forward(self, batch: Batch) -> Output:
        hidden, attention = self.encode(batch)
        # Eq. 3, 4 and 6 multiply by the trigger's attention. Doing so before Eq. 2's mean gives the
        # same, once for each token and not for each span: shared[i, k] = A[i, k] * A[trigger, k].
        shared = attention * rows(attention, batch.trigger[:, None])  # [B, T, T]
        spans, clues = self.fuse(batch, hidden, shared)
        start, end = self.boundaries(batch, hidden, shared)

        # After Eq. 6, s~ = W^s [start; s; end]: a sum of three products, two of which depend on one token.
        from_start, from_span, from_end = self.w_s.weight.chunk(3, dim=1)
        s_tilde = F.linear(spans, from_span, self.w_s.bias)  # [B, S, D]
        s_tilde = s_tilde + rows(F.linear(start, from_start), batch.first)
        s_tilde = s_tilde + rows(F.linear(end, from_end), batch.last)

        edges = torch.cat([self.w4(start), self.w5(end)], dim=-1).float()
        return Output(self.classify(batch, hidden, s_tilde), edges, clues, spans, hidden)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Eq. 1, role-interactive encoding: H^s [B, T, D], and the last layer's attention [B, T, T]."""
        if batch.ids.size(1) <= self.encoder.config.max_tokens:
            out = self.encoder(batch.ids, batch.mask, attention_layers=[-1])
            return out.hidden, out.attention[0].mean(1)  # the mean over heads of Eq. 2 and 4
        masks = batch.mask.cpu(), batch.is_word.cpu()  # planning windows on a GPU would stall it for each
        hidden, attention = zip(*map(self.encode_windows, batch.ids, *masks), strict=True)
        return torch.stack(hidden), torch.stack(attention)

    def encode_windows(self, ids: Tensor, mask: Tensor, is_word: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 1 for one sequence [T] that is too long for the encoder: the mean over overlapping windows."""
        frame = mask & ~is_word  # the type, the trigger's markers and the roles are in every window
        words, room = int(is_word.sum()), self.encoder.config.max_tokens - int(frame.sum())
        if room < 4:
            raise ValueError("An event type's roles alone fill the encoder. Give it fewer or shorter roles.")
        windows = 1 + max(0, math.ceil((words - room) / (0.75 * room)))
        rank = is_word.cumsum(0) - 1
        hidden = torch.zeros(len(ids), self.encoder.config.width, device=ids.device)
        attention = torch.zeros(len(ids), len(ids), device=ids.device)
        visits = torch.zeros(len(ids), 1, device=ids.device)
        for start in np.linspace(0, max(0, words - room), windows).round():
            at = (frame | is_word & (rank >= start) & (rank < start + room)).nonzero()[:, 0]
            at = at.to(ids.device, non_blocking=True)
            out = self.encoder(ids[None, at], attention_layers=[-1])
            hidden[at] += out.hidden[0]
            attention[at[:, None], at] += out.attention[0][0].mean(0)
            visits[at] += 1
        visits = visits.clamp(min=1)  # padding has none
        return (hidden / visits).to(out.hidden.dtype), (attention / visits).to(out.attention[0].dtype)

    def normalise(self, product: Tensor, allowed: Tensor) -> Tensor:
        """The weights p of Eq. 3, 4 and 6: product [B, N, K] over the keys allowed [B, K] -> [B, N, K].

        Departure: the paper prints a softmax, but products of attention weights are so small that their
        softmax is flat. The released code divides by the sum, and so do we unless asked.
        """
        if self.config.pooling == "softmax":
            return product.masked_fill(~allowed[:, None], NEVER).softmax(-1)
        product = product * allowed[:, None].to(product.dtype)
        return product * product.sum(-1, keepdim=True).clamp(min=1e-12).reciprocal()

    def fuse(self, batch: Batch, hidden: Tensor, shared: Tensor) -> tuple[Tensor, Tensor | None]:
        """Eq. 2-5: each span with its clues and its roles, s [B, S, D], and the clue weights [B, S, T].

        All three parts of Eq. 5 are weighted sums of rows of H, and W (p H) = p (H W). So W_1 goes first,
        on T tokens, and each span costs only a weighted sum.
        """
        w_mean, *w_pooled = self.w1.weight.split(hidden.size(-1), dim=1)
        position = torch.arange(hidden.size(1), device=hidden.device)
        # Tokens 2 to 3 of five: up_to[3] - up_to[1] = [1 1 1 1 0] - [1 1 0 0 0] = [0 0 1 1 0]
        up_to = ((position <= position[:, None]) & batch.is_word[:, None]).to(shared.dtype)  # [B, T, T]
        inside = rows(up_to, batch.last) - rows(up_to, batch.first - 1)  # [B, S, T] 1 on the span's tokens
        mean = inside / inside.sum(-1, keepdim=True).clamp(min=1)  # a product with this is Eq. 2's mean
        fused = mean @ F.linear(hidden, w_mean, self.w1.bias)
        clues = None
        if self.config.stcp:  # span-trigger-based contextual pooling
            clues = self.normalise(mean @ shared, batch.is_word)  # Eq. 2, 3: p^c [B, S, T]
            fused = fused.baddbmm(clues, F.linear(hidden, w_pooled[0]))  # Eq. 3: c
        if self.config.rlig:  # role-based latent information guidance
            to_roles = shared.take_along_dim(batch.role_at[:, None], dim=2)  # [B, T, R]
            guidance = self.normalise(mean @ to_roles, batch.is_role)  # Eq. 4: p^r [B, S, R]
            fused = fused.baddbmm(guidance, F.linear(rows(hidden, batch.role_at), w_pooled[-1]))  # Eq. 4: r
        return fused.tanh(), clues  # Eq. 5

    def boundaries(self, batch: Batch, hidden: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 6: each token as the start of a span and as its end, both [B, T, D].

        Departure: as in the released code, p comes from that token's attention, not the whole span's.
        """
        start, end = self.w_start(hidden), self.w_end(hidden)
        if self.config.stcp or self.config.rlig:
            is_role = torch.zeros_like(batch.is_word).scatter(1, batch.role_at, batch.is_role)  # [B, T]
            words_and_roles = (batch.is_word & self.config.stcp) | (is_role & self.config.rlig)
            p = self.normalise(shared, words_and_roles)
            start, end = torch.cat([start, p @ start], dim=-1), torch.cat([end, p @ end], dim=-1)
        return self.w2(start).tanh(), self.w3(end).tanh()

    def classify(self, batch: Batch, hidden: Tensor, s: Tensor) -> Tensor:
        """Eq. 8 and Eq. 9: the spans' s~ [B, S, D] -> logits [B, S, R].

        I = [s; t; |t - s|; t * s; e; length] is never formed: the first layer is applied to each part
        apart. Then t and e cost nothing for each span, and W (t * s) = (W * t) s joins the product for s.
        """
        w_s, w_t, w_difference, w_product, w_e, w_length = self.ffn.weight.split(
            [hidden.size(-1)] * 5 + [self.config.length_width], dim=1
        )
        t = rows(hidden, batch.trigger[:, None]).to(s.dtype)  # [B, 1, D] the left <t>
        e = hidden[:, 1:2]  # [B, 1, D] the left <e>
        length = (batch.last - batch.first).clamp(max=self.config.longest_span - 1)
        x = F.linear((t - s).abs(), w_difference)  # [B, S, F]
        x = x.baddbmm(s, (w_s.to(s.dtype) + w_product.to(s.dtype) * t).mT)  # s and t * s
        x = x + (F.linear(t, w_t, self.ffn.bias) + F.linear(e, w_e))
        x = x + F.embedding(length, F.linear(self.length.weight, w_length))
        if self.offset:  # Ours: on which side of the trigger the span is, and how far, in powers of two
            nearest = batch.trigger[:, None].clamp(batch.first, batch.last)  # [B, S] of the span's tokens
            offset = nearest - batch.trigger[:, None]
            bucket = offset.sign() * (offset.abs() + 1).log2().ceil().clamp(max=FAR).long()
            x = x + F.embedding(FAR + bucket, self.offset.weight.to(x.dtype) / 2)  # halved, to start gently
        # Departure: as in the released code, only the roles of the event's own type compete.
        logits = (F.gelu(x) @ F.embedding(batch.roles, self.classifier.weight).mT).float()
        logits = logits + self.classifier.bias[batch.roles][:, None]
        return logits.masked_fill(~batch.is_role[:, None], NEVER)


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


def decode(margins: NDArray[np.float32], threshold: float) -> list[tuple[int, int]]:
    """The paper's decoding: margins [S, R - 1] -> (span, role) wherever a span's best label is not "none"."""
    spans = np.flatnonzero(margins.max(1, initial=NEVER) > threshold)
    return [(int(span), int(margins[span].argmax())) for span in spans]


def decode_by_role(
    margins: NDArray[np.float32], threshold: float, first: Indices, last: Indices, most: Sequence[int]
) -> list[tuple[int, int]]:
    """Ours, with ranking_loss: each role takes its best spans that do not overlap, up to its `most`."""
    found = []
    for role, column in enumerate(margins.T.copy()):
        for _ in range(most[role]):
            if column.max(initial=NEVER) <= threshold:
                break
            best = int(column.argmax())
            found.append((best, role))
            column[(first <= last[best]) & (last >= first[best])] = NEVER
    return found
