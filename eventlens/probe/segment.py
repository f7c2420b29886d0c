"""Cutting a story into events by asking, at each gap between sentences, how well a line break would fit.

A small model cannot be trusted to copy a story and add the breaks. But it can score them: the look-ahead
score of a gap is log P(line break, the next words) - log P(space, the same words), given the story so far.
"""

import bisect
import math
import statistics
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from tqdm import tqdm

import llama
from eventlens import sentences

BREAK = "\n"
LOOK_AHEAD = 12  # tokens
WINDOW = 2048  # tokens read at once; a quarter of each window is only context for the rest
BRANCH_TOKENS = 256  # read in one pass


@dataclass
class Branch:
    """Another way to go on at one gap: `ids` in place of the story's tokens from `fork` to `end`."""

    word: int
    fork: int
    end: int
    ids: list[int]


def branches(tokenizer: llama.Tokenizer, words: list[str], story: llama.Tokens) -> list[Branch]:
    text = " ".join(words)
    word_at = list(accumulate((len(word) + 1 for word in words), initial=0))
    token_ends = [end for _, end in story.offsets]
    found = []
    for word in sentences.starts(words):
        # Start a word early: Llama 3 has one token for a full stop and the line break after it.
        start, gap = max(0, word_at[word - 1] - 1), word_at[word] - 1
        fork = bisect.bisect_right(token_ends, start)
        stop = token_ends[min(bisect.bisect_right(token_ends, gap) + LOOK_AHEAD, len(token_ends)) - 1]
        ids = tokenizer.encode(text[start:gap] + BREAK + text[gap + 1 : stop]).ids
        same = next(i for i, token in enumerate(ids) if token != story.ids[fork + i])
        if fork + same > 0:
            found.append(Branch(word, fork + same, bisect.bisect_right(token_ends, stop), ids[same:]))
    return found


def log_probabilities(model: llama.Llama, hidden: Tensor, runs: list[list[int]]) -> Tensor:
    """The log-probability of each run of tokens, from the hidden states [all their tokens, D] before them."""
    targets = torch.tensor([token for run in runs for token in run], device=hidden.device)
    each = model.logits(hidden).log_softmax(-1, dtype=torch.float32).take_along_dim(targets[:, None], dim=1)
    return torch.stack([part.sum() for part in each.split([len(run) for run in runs])])


def compare(
    model: llama.Llama, ids: list[int], offset: int, hidden: Tensor, cache: llama.Cache, group: list[Branch]
) -> Tensor:
    """The scores of a group of gaps in one pass. The cache holds the story's tokens from `offset`."""
    tensor = torch.tensor
    before = tensor([at - 1 - offset for b in group for at in range(b.fork, b.end)], device=model.device)
    with_space = log_probabilities(model, hidden[before], [ids[b.fork : b.end] for b in group])

    # Each branch starts again from the token before its fork. It sees the story up to there, and itself.
    inputs = tensor([[token for b in group for token in [ids[b.fork - 1], *b.ids[:-1]]]], device=model.device)
    fork = tensor([b.fork - 1 - offset for b in group for _ in b.ids], device=model.device)[:, None]
    cache.length = group[-1].fork - 1 - offset
    visible = torch.cat(
        [torch.arange(cache.length, device=model.device) < fork, (fork == fork.T).tril()], dim=1
    )
    branched = model.read(inputs, cache, visible=visible)[0]
    with_break = log_probabilities(model, branched, [b.ids for b in group])
    return with_break - with_space


@torch.inference_mode()
def gap_scores(model: llama.Llama, tokenizer: llama.Tokenizer, words: list[str]) -> dict[int, float]:
    """The look-ahead score of each gap, by the index of the word after it."""
    story = tokenizer.encode(" ".join(words), start_token=True)
    waiting = branches(tokenizer, words, story)[::-1]
    scores: dict[int, float] = {}
    window, start = min(WINDOW, model.config.context), tokenizer.encode("", start_token=True).ids
    with tqdm(desc="Scoring gaps", total=len(waiting), unit="gap", leave=False, delay=2) as progress:
        while waiting:
            offset = 0 if waiting[-1].end <= window else max(0, waiting[-1].fork - window // 4)
            inside = [waiting.pop()]
            while waiting and waiting[-1].end <= offset + window:
                inside.append(waiting.pop())
            ids = story.ids[offset : inside[-1].end]
            if offset:  # the start token, if the model has one, opens every window
                ids[: len(start)] = start
            cache = llama.Cache(len(ids) + sum(len(b.ids) for b in inside))
            hidden = model.read(torch.tensor([ids], device=model.device), cache)[0]
            size = BRANCH_TOKENS // (LOOK_AHEAD + 2)
            # Last gaps first: each group writes over the part of the cache that the next no longer needs.
            for first in reversed(range(0, len(inside), size)):
                group = inside[first : first + size]
                found = compare(model, story.ids, offset, hidden, cache, group).tolist()
                scores |= {b.word: score for b, score in zip(group, found, strict=True)}
                progress.update(len(group))
    return dict(sorted(scores.items()))


def boundaries(
    model: llama.Llama, tokenizer: llama.Tokenizer, words: list[str], least: float
) -> dict[int, float]:
    """The first word of each event after the first -> the strength of that boundary.

    Strength is a gap's score in standard deviations above the story's mean, so that models and stories
    compare. A boundary is a gap that is stronger than `least` and than the gaps on both sides of it.
    """
    scores = gap_scores(model, tokenizer, words)
    if len(scores) < 2:
        return {}
    mean, spread = statistics.fmean(scores.values()), statistics.pstdev(scores.values()) or 1
    z = [-math.inf, *((score - mean) / spread for score in scores.values()), -math.inf]
    return {word: z[i] for i, word in enumerate(scores, start=1) if z[i] > max(least, z[i - 1], z[i + 1])}


def events(words: list[str], starts: list[int]) -> list[str]:
    return [" ".join(words[a:b]) for a, b in zip([0, *starts], [*starts, len(words)], strict=True)]
