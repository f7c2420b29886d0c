"""Cutting a story into events, from two signs that a model gives at each gap between sentences.

Looking back: at a new event, heads past the middle of the model stop attending to the sentences before.
Looking ahead: the next words are likelier after a line break, compared with after a space.
`measure` takes both from one reading of the story, and Gaps.strengths joins them.

Axes: L layers, H heads, G gaps, S sentences, K tokens, n queries of a block.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eventlens import sentences
from llama import Cache, Llama, Tokenizer

type Array = NDArray[np.float64]
type Progress = Callable[[int], object] | None  # is told how many more gaps are done
BREAK = "\n"
LOOK_BACK, LOOK_AHEAD = 3, 12  # sentences, tokens
WINDOW, WINDOW_GAPS = 2048, 160  # tokens read at once, of which a quarter is context, and gaps at most
BRANCH_GAPS = 18  # whose branches are read in one pass


@dataclass
class Gaps:
    words: list[int]  # the word after each gap
    look_ahead: Array  # [G] log P(line break, the next words) - log P(space, the same words)
    look_back: Array  # [L, H, G] log of the next sentence's share of attention for the three before it
    opening: Array  # [L, H, S, S] such shares from sentence to sentence, for the story's first forty

    @property
    def drops(self) -> Array:
        """[L, H, G] how far each head's look back falls below its usual, in standard deviations."""
        return -standard(self.look_back)

    @property
    def strengths(self) -> Array:
        """[G] both signs, in standard deviations above the story's mean, so that models compare."""
        layers = len(self.look_back)
        third_quarter = self.drops[layers // 2 : math.ceil(3 * layers / 4)].mean((0, 1))
        return standard(standard(third_quarter) + standard(self.look_ahead))

    def boundaries(self, least: float) -> dict[int, float]:
        """The first word of each later event -> its strength: above `least`, and above both neighbours."""
        z = [-math.inf, *self.strengths.tolist(), -math.inf]
        peaks = [i for i in range(1, len(z) - 1) if z[i] > max(least, z[i - 1], z[i + 1])]
        return {self.words[i - 1]: z[i] for i in peaks if len(self.words) > 1}


@dataclass
class Branch:
    """Another way to go on at one gap: `ids` in place of the story's tokens from `fork` to `end`."""

    fork: int
    end: int
    ids: list[int]


@torch.inference_mode()
def measure(
    model: Llama, tokenizer: Tokenizer, words: list[str], starts: list[int], progress: Progress = None
) -> Gaps:
    """`starts` holds the first word of each sentence but the first. A long story is read in windows."""
    text = " ".join(words)
    story, start_token = tokenizer.encode(text, start_token=True), tokenizer.encode("", start_token=True).ids
    word_at = list(accumulate((len(word) + 1 for word in words), initial=0))
    token_ends, window = [end for _, end in story.offsets], min(WINDOW, model.config.context)
    branches = [branch(tokenizer, text, token_ends, word_at[word - 1], word_at[word] - 1) for word in starts]
    sentence = np.searchsorted([word_at[word] - 1 for word in starts], token_ends)  # of each token
    ends = np.searchsorted(sentence, np.arange(len(starts)) + 2).tolist()  # of the sentence after each gap
    needs = [min(max(b.end, end), b.fork + window // 2) for b, end in zip(branches, ends, strict=True)]

    back = np.zeros((model.config.layers, model.config.heads, len(starts)))
    gaps, first = Gaps(starts, np.zeros(len(starts)), back, np.zeros(0)), 0
    while first < len(starts):
        offset = max(0, branches[first].fork - window // 4)
        last = min(bisect.bisect_right(needs, offset + window), first + WINDOW_GAPS)
        ids = story.ids[offset : needs[last - 1]]
        ids[: len(start_token)] = start_token  # if the model has one, it opens every window
        meter = SentenceMeter(model, sentence[offset : offset + len(ids)] - sentence[offset])
        cache = Cache(len(ids) + sum(len(b.ids) for b in branches[first:last]))
        hidden = model.read(torch.tensor([ids], device=model.device), cache, meter)[0]

        totals = meter.totals.cpu().double().numpy()
        shares = totals / totals.sum(-1, keepdims=True).clip(1e-30)  # [L, H, from, to]
        for gap in range(first, last):
            s = gap + 1 - sentence[offset]  # the sentence after the gap
            gaps.look_back[..., gap] = np.log(shares[..., s, max(0, s - LOOK_BACK) : s].sum(-1).clip(1e-30))
        if first == 0:
            gaps.opening = shares[..., :40, :40].copy()
        # Last gaps first: each group writes over the part of the cache that the next no longer needs.
        for gap in reversed(range(first, last, BRANCH_GAPS)):
            group = branches[gap : min(gap + BRANCH_GAPS, last)]
            gaps.look_ahead[gap : gap + len(group)] = look_ahead(model, ids, offset, hidden, cache, group)
        if progress:
            progress(last - first)
        first = last
    return gaps


class SentenceMeter:
    """Adds up attention from sentence to sentence, `totals` [L, H, S, S], block by block."""

    def __init__(self, model: Llama, sentence: NDArray[np.intp]) -> None:
        self.sentence, count = sentence, sentence[-1] + 1
        self.member = torch.eye(count)[sentence].to(model.device)  # [K, S] 1 where a token is in a sentence
        self.member[0] = 0  # heads with nothing to look for rest on the first token, so it is left out
        self.totals = self.member.new_zeros(model.config.layers, model.config.heads, count, count)

    def __call__(self, layer: int, first: int, weights: Tensor, output: Tensor) -> None:
        seen = weights.size(3)
        asking = slice(self.sentence[first], self.sentence[seen - 1] + 1)  # the sentences of these queries
        from_sentences = self.member[first:seen, asking].T @ weights[0].float()  # [H, n, K] -> [H, S, K]
        self.totals[layer, :, asking] += from_sentences @ self.member[:seen]


def branch(tokenizer: Tokenizer, text: str, token_ends: list[int], before: int, gap: int) -> Branch:
    """`gap` is the place of the space, and `before` of the word before it: Llama 3 has a token for ".\\n"."""
    stop = token_ends[min(bisect.bisect_right(token_ends, gap) + LOOK_AHEAD, len(token_ends)) - 1]
    left, right = text[max(0, before - 1) : gap], text[gap + 1 : stop]
    spaced, broken = (tokenizer.encode(left + between + right).ids for between in (" ", BREAK))
    same = next(i for i, token in enumerate(broken) if token != spaced[i])
    end = bisect.bisect_right(token_ends, stop)
    return Branch(max(1, end - len(spaced[same:])), end, broken[same:])


def look_ahead(
    model: Llama, ids: list[int], offset: int, hidden: Tensor, cache: Cache, group: list[Branch]
) -> list[float]:
    """The scores of a group of gaps in one pass. `ids`, `hidden` and the cache start at token `offset`."""
    runs = [range(b.fork - offset, b.end - offset) for b in group]
    before = hidden[[at - 1 for run in runs for at in run]]
    with_space = log_probabilities(model, before, [[ids[at] for at in run] for run in runs])

    # Each branch starts again from the token before its fork. It sees the story up to there, and itself.
    inputs = [token for b in group for token in [ids[b.fork - 1 - offset], *b.ids[:-1]]]
    fork = torch.tensor([[b.fork - 1 - offset] for b in group for _ in b.ids])
    cache.length = int(fork[-1])
    visible = torch.cat([torch.arange(cache.length) < fork, (fork == fork.T).tril()], dim=1).to(model.device)
    branched = model.read(torch.tensor([inputs], device=model.device), cache, visible=visible)
    return (log_probabilities(model, branched[0], [b.ids for b in group]) - with_space).tolist()


def log_probabilities(model: Llama, hidden: Tensor, runs: list[list[int]]) -> Tensor:
    """The log-probability of each run of tokens, from the hidden states [all their tokens, D] before them."""
    targets = torch.tensor([token for run in runs for token in run], device=hidden.device)
    each = model.logits(hidden).log_softmax(-1, dtype=torch.float32).take_along_dim(targets[:, None], dim=1)
    return torch.stack([part.sum() for part in each.split([len(run) for run in runs])])


def standard(x: Array) -> Array:
    """In standard deviations from the mean, along the last axis."""
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True).clip(1e-12) if x.size else x


def gap_scores(model: Llama, tokenizer: Tokenizer, words: list[str]) -> dict[int, float]:
    """The look-ahead score of each gap, by the index of the word after it."""
    gaps = measure(model, tokenizer, words, sentences.starts(words))
    return dict(zip(gaps.words, gaps.look_ahead.tolist(), strict=True))


def boundaries(model: Llama, tokenizer: Tokenizer, words: list[str], least: float) -> dict[int, float]:
    return measure(model, tokenizer, words, sentences.starts(words)).boundaries(least)


def events(words: list[str], starts: list[int]) -> list[str]:
    return [" ".join(words[a:b]) for a, b in zip([0, *starts], [*starts, len(words)], strict=True)]
