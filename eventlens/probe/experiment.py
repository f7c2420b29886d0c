"""The study's experiment (its section 2): one story under two prompts -> attention by part of speech.

Read in order: Prompt, Meter, the two alignments, run_condition, run_story.
Eq. 2 is `attend` in llama.py, Eq. 1 is Meter and by_tag here, and Eq. 3 is in analysis.py.

Axes: L layers, H heads, P tokens of the prompt, n queries of a block.
"""

import bisect
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

import llama
import pos_tags
from eventlens import sentences
from eventlens.probe import segment
from eventlens.probe.results import Result
from eventlens.probe.settings import CONDITIONS, Settings, Story

Words = list[tuple[int, int, str]]  # start, end and tag


@dataclass
class Prompt:
    ids: list[int]
    anchors: list[int | None]  # each token's first character in the story, spaces aside; None outside it


@dataclass
class Prepared:
    """All that can be known, and can go wrong, before the model is loaded."""

    story: Story
    words: Words
    tag_source: str
    prompts: dict[str, Prompt]


def anchors(text: str, tokens: llama.Tokens, start: int, length: int) -> list[int | None]:
    """Offsets include a token's leading space, so a token is placed by its first other character."""
    first = [
        end - len(text[begin:end].lstrip()) if text[begin:end].strip() else -1
        for begin, end in tokens.offsets
    ]
    return [at - start if start <= at < start + length else None for at in first]


def make_prompt(tokenizer: llama.Tokenizer, template: dict[str, str], story: str) -> Prompt:
    def chat(text: str) -> tuple[str, llama.Tokens]:
        contents = {"system": template["system"], "user": template["user"].replace("{story}", text)}
        return tokenizer.chat(
            [{"role": role, "content": content} for role, content in contents.items() if content]
        )

    text, tokens = chat(story)
    start = chat("\uffff")[0].find("\uffff")  # a short story might also occur in the instruction
    if start < 0 or not text.startswith(story, start):
        raise ValueError("This model's chat template alters the story. Choose another model.")
    return Prompt(tokens.ids, anchors(text, tokens, start, len(story)))


def prepare(story: Story, tokenizer: llama.Tokenizer, context: int, settings: Settings) -> Prepared:
    def check(tokens: int, qualifier: str = "") -> None:
        if tokens > context:
            raise ValueError(
                f"{story.name} is too long: with its prompt and its copy it takes {qualifier}{tokens} "
                f"tokens, and the model's limit is {context}. Cut it into parts, or choose another model."
            )

    words = story.text.split()
    if len(story.text) > 50 * context:  # far too long to be worth counting exactly
        check(2 * max(len(words), len(tokenizer.encode(story.text[: 50 * context]).ids)), "over ")
    prompts = {
        name: make_prompt(tokenizer, settings.prompts[name], story.text) for name in CONDITIONS.values()
    }
    longest = max(len(prompt.ids) for prompt in prompts.values())
    most_breaks = segment.BREAK.join(segment.events(words, sentences.starts(words)))
    check(longest + (longest if settings.reply == "generate" else len(tokenizer.encode(most_breaks).ids)))
    try:
        return Prepared(story, *pos_tags.tag_with_source(story.text, story.conllu), prompts)
    except ValueError as error:
        raise ValueError(f"{story.name}.conllu: {error}") from None


class Meter:
    """S of Eq. 1 for each token of the prompt, `totals` [L, H, P], gathered block by block.

    "received" is what the authors' code measures: the weight that a token gets, summed over the queries
    that count. "output" is the length of the vector that their Eq. 2 prints, at that token.
    """

    def __init__(self, model: llama.Llama, prompt_tokens: int, counts: list[bool], measure: str) -> None:
        self.totals = torch.zeros(model.config.layers, model.config.heads, prompt_tokens, device=model.device)
        self.counts = torch.tensor([counts], dtype=model.norm.weight.dtype, device=model.device)
        self.measure = measure

    def __call__(self, layer: int, first: int, weights: Tensor, output: Tensor) -> None:
        totals, n = self.totals[layer], weights.size(2)
        if self.measure == "received":
            # The column sums, as a product: sums[h, k] = sum over q of counts[q] * weights[h, q, k]
            sums = (self.counts[:, first : first + n] @ weights[0])[:, 0, : totals.size(1)]  # [H, keys]
            totals[:, : sums.size(1)] += sums
        elif first < totals.size(1):
            totals[:, first : first + n] = output[0, :, : totals.size(1) - first].float().norm(dim=-1)


def align_by_offsets(prompt: Prompt, words: Words) -> list[list[int]]:
    """For each word, its tokens: those whose first character it holds."""
    starts, tokens = [start for start, _, _ in words], [list[int]() for _ in words]
    for position, anchor in enumerate(prompt.anchors):
        if anchor is not None:
            tokens[max(0, bisect.bisect_right(starts, anchor) - 1)].append(position)
    return tokens


def align_by_ids(prompt: Prompt, words: Words, text: str, tokenizer: llama.Tokenizer) -> list[list[int]]:
    """The study's way: encode each word alone, and take those ids wherever they are in the prompt.

    In running text a word's token includes the space before it, so most words are not found, and what is
    found is often a piece of another word.
    """
    places: dict[int, list[int]] = {}
    for position, token in enumerate(prompt.ids):
        places.setdefault(token, []).append(position)
    return [
        [at for token in tokenizer.encode(text[a:b]).ids for at in places.get(token, [])] for a, b, _ in words
    ]


def by_tag(
    totals: NDArray[np.float32], words: Words, tokens: list[list[int]]
) -> dict[str, NDArray[np.float64]]:
    """Eq. 1 before its mean over heads: [L, H] for each tag.

    Departure: the paper adds up a tag's tokens. Its code then divides by their number, and so do we.
    """
    counts = {tag: np.zeros(totals.shape[-1]) for tag in pos_tags.TAGS}
    for (_, _, tag), positions in zip(words, tokens, strict=True):
        np.add.at(counts[tag], positions, 1)
    return {
        tag: np.einsum("lhp,p->lh", totals, count) / count.sum()
        for tag, count in counts.items()
        if count.any()
    }


@torch.inference_mode()
def run_condition(
    model: llama.Llama, tokenizer: llama.Tokenizer, prompt: Prompt, replay: str | None, settings: Settings
) -> tuple[NDArray[np.float32], list[int]]:
    """The meter's totals [L, H, P] and the reply: `replay`, or else the model's own."""
    if replay is None:  # the study's way: every token counts as a query
        meter = Meter(model, len(prompt.ids), [True] * 2 * len(prompt.ids), settings.measure)
        tokens = model.generate(
            prompt.ids, len(prompt.ids), tokenizer.stop, settings.temperature, settings.seed, meter
        )
        reply = list(tqdm(tokens, "Generating", len(prompt.ids), leave=False, unit="token", delay=2))
    else:  # Departure: only the story's words count as queries, so both conditions have as many
        copy = tokenizer.encode(replay)
        counts = [at is not None for at in prompt.anchors + anchors(replay, copy, 0, len(replay))]
        meter, reply = Meter(model, len(prompt.ids), counts, settings.measure), copy.ids
        model.read(torch.tensor([prompt.ids + reply], device=model.device), watch=meter)
    return meter.totals.cpu().numpy(), reply


def run_story(
    model: llama.Llama, tokenizer: llama.Tokenizer, prepared: Prepared, settings: Settings
) -> Result:
    story, words, plain = prepared.story, prepared.words, prepared.story.text.split()
    replaying = settings.reply == "replay"
    boundaries = segment.boundaries(model, tokenizer, plain, settings.strength) if replaying else {}
    copies = {
        "segmentation": segment.BREAK.join(segment.events(plain, list(boundaries))),
        "control": story.text,
    }
    arrays, by_word, replies = {}, {}, list[dict[str, Any]]()
    for condition, prompt in prepared.prompts.items():
        replay = copies[condition] if replaying else None
        totals, reply = run_condition(model, tokenizer, prompt, replay, settings)
        own = align_by_offsets(prompt, words)
        tokens = own if settings.align == "offsets" else align_by_ids(prompt, words, story.text, tokenizer)
        arrays[condition] = by_tag(totals, words, tokens)
        overall = totals.mean((0, 1))
        by_word[condition] = [float(overall[positions].mean()) if positions else 0.0 for positions in own]
        text = tokenizer.decode(reply) if replay is None else replay
        match = SequenceMatcher(None, plain, text.split(), autojunk=False) if text.split() != plain else None
        replies.append(
            {
                "story": story.name,
                "condition": condition,
                "prompt_tokens": len(prompt.ids),
                "reply_tokens": len(reply),
                "faithfulness": match.ratio() if match else 1.0,  # 2 * matching words / all words of both
                "text": text,
            }
        )
    details = {
        "text": story.text,
        "words": words,
        "tag_source": prepared.tag_source,
        "boundaries": list(boundaries.items()),
        "by_word": by_word,
        "replies": replies,
    }
    return Result(story.name, arrays, details)
