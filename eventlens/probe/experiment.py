"""The attention study from end to end: does cutting a story into events change what Llama attends to?

run_story measures one story (the study's section 2), and run_tests compares all of them (its section 3).
Eq. 2 is `attend` in llama.py, Eq. 1 is Meter and by_tag, and Eq. 3 is in across_stories.

Axes: N stories, L layers, H heads, P tokens of the prompt, n queries of a block.
"""

import bisect
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import torch  # only when the model runs, so that saved arrays are tested without it
lazy from torch import Tensor

import pos_tags
import stats
from eventlens import InputError
from eventlens.probe.settings import CONDITIONS, Pair, Settings, Story
lazy import llama
lazy from eventlens.probe import segment
lazy from llama import Llama, Tokenizer, Tokens

ALPHA = 0.05
type Array = NDArray[np.float64]
type Arrays = dict[str, dict[str, Array]]  # condition -> tag -> [L, H]
type Words = list[tuple[int, int, str]]  # start, end and tag


@dataclass
class Prompt:
    ids: list[int]
    anchors: list[int | None]  # the character of the story that places each token; None outside the story


@dataclass
class Prepared:
    """All that can be known, and can go wrong, before the model is loaded."""

    story: Story
    words: Words
    tag_source: str
    prompts: dict[str, Prompt]  # by condition: the pair that every story gets
    own: dict[str, Prompt]  # and this story's own pair. Either may be empty
    wording: Pair


@dataclass
class Result:
    story: str
    arrays: Arrays
    own: Arrays  # under the story's own wordings, if it had any
    details: dict[str, Any]  # the text, tags, replies and settings; empty for the authors' arrays


def run_story(model: Llama, tokenizer: Tokenizer, prepared: Prepared, settings: Settings) -> Result:
    """The model reads the story twice: asked to copy it in events, and asked only to copy it."""
    story, words, plain = prepared.story, prepared.words, prepared.story.text.split()
    # Departure: a small model copies badly, so by default we write its replies, and let it place the breaks.
    replaying, boundaries = settings.reply == "replay", {}
    if replaying:
        boundaries = segment.measure(model, tokenizer, plain, story.starts).boundaries(settings.strength)
    cut = segment.BREAK.join(segment.events(plain, list(boundaries)))

    def run_pair(prompts: dict[str, Prompt], *copies: str) -> tuple[Arrays, dict[str, Any]]:
        arrays, by_word, replies = {}, {}, []
        for (condition, prompt), copy in zip(prompts.items(), copies, strict=False):
            totals, reply = run_condition(model, tokenizer, prompt, copy if replaying else None, settings)
            placed = align_by_offsets(prompt, words)
            tokens = align_by_ids(prompt, words, story.text, tokenizer) if settings.align == "ids" else placed
            arrays[condition] = by_tag(totals, words, tokens)

            overall, text = totals.mean((0, 1)), copy if replaying else tokenizer.decode(reply)
            by_word[condition] = [float(overall[at].mean()) if at else 0.0 for at in placed]
            match = 1.0 if replaying else SequenceMatcher(None, plain, text.split(), autojunk=False).ratio()
            sizes = {"prompt_tokens": len(prompt.ids), "reply_tokens": len(reply), "faithfulness": match}
            replies.append({"story": story.name, "condition": condition, **sizes, "text": text})
        return arrays, {"by_word": by_word, "replies": replies}

    # Ours: under the story's own wordings both copies are the same, so that the wording alone differs.
    own, details = run_pair(prepared.own, cut, cut)
    arrays, details = run_pair(prepared.prompts, cut, story.text) if prepared.prompts else (own, details)
    details |= {"text": story.text, "words": words, "tag_source": prepared.tag_source}
    details |= {"boundaries": list(boundaries.items()), "wording": prepared.wording}
    return Result(story.name, arrays, own, details)


def run_condition(
    model: Llama, tokenizer: Tokenizer, prompt: Prompt, replay: str | None, settings: Settings
) -> tuple[NDArray[np.float32], list[int]]:
    """The meter's totals [L, H, P] and the reply: `replay`, or else the model's own."""
    size = len(prompt.ids)
    if replay is None:  # the study's way: every token counts as a query
        meter = Meter(model, size, [True] * 2 * size, settings.measure)
        how = tokenizer.stop, settings.temperature, settings.seed
        reply = llama.generate_by_drafts(model, prompt.ids, size, *how, meter)
    else:  # Departure: only the story's words count, so both conditions have as many
        reply, counts = [], [at is not None for at in prompt.anchors]
        for part in re.split("(\n)", replay):  # apart, or Llama 3 would join a break to the stop before it
            tokens = tokenizer.encode(part)
            reply += tokens.ids
            counts += [at is not None for at in anchors(part, tokens, 0, len(part))]
        meter = Meter(model, size, counts, settings.measure)
        with torch.inference_mode():
            model.read(torch.tensor([prompt.ids + reply], device=model.device), watch=meter)
    return meter.totals.cpu().numpy(), reply


class Meter:
    """S of Eq. 1 for each token of the prompt, `totals` [L, H, P], gathered block by block.

    "received" is what the authors' code measures: the weight that a token gets, summed over the queries
    that count. "output" is the length of the vector that their Eq. 2 prints, at that token.
    """

    def __init__(self, model: Llama, prompt_tokens: int, counts: list[bool], measure: str) -> None:
        self.counts, self.measure = model.norm.weight.new_tensor([counts]), measure
        self.totals = self.counts.new_zeros(model.config.layers, model.config.heads, prompt_tokens).float()

    def __call__(self, layer: int, first: int, weights: Tensor, output: Tensor) -> None:
        totals, n = self.totals[layer], weights.size(2)
        if self.measure == "received":
            # The column sums, as a product: sums[h, k] = sum over q of counts[q] * weights[h, q, k]
            sums = (self.counts[:, first : first + n] @ weights[0])[:, 0, : totals.size(1)]  # [H, keys]
            totals[:, : sums.size(1)] += sums
        elif first < totals.size(1):
            totals[:, first : first + n] = output[0, :, : totals.size(1) - first].float().norm(dim=-1)


def align_by_offsets(prompt: Prompt, words: Words) -> list[list[int]]:
    """For each word, its tokens: those whose anchor it holds."""
    starts, tokens = [start for start, _, _ in words], [list[int]() for _ in words]
    for position, anchor in enumerate(prompt.anchors):
        if anchor is not None:
            tokens[max(0, bisect.bisect_right(starts, anchor) - 1)].append(position)
    return tokens


def align_by_ids(prompt: Prompt, words: Words, text: str, tokenizer: Tokenizer) -> list[list[int]]:
    """The study's way: encode each word alone, and take those ids wherever they are in the prompt.

    In running text a word's token includes the space before it, so most words are not found, and what is
    found is often a piece of another word.
    """
    alone = [tokenizer.encode(text[start:end]).ids for start, end, _ in words]
    return [np.argwhere(np.equal.outer(ids, prompt.ids))[:, 1].tolist() for ids in alone]


def by_tag(totals: NDArray[np.float32], words: Words, tokens: list[list[int]]) -> dict[str, Array]:
    """Eq. 1 before its mean over heads: [L, H] for each tag.

    Departure: the paper adds up a tag's tokens. Its code then divides by their number, and so do we.
    """
    counts = {tag: np.zeros(totals.shape[-1]) for tag in pos_tags.TAGS}
    for (_, _, tag), positions in zip(words, tokens, strict=True):
        np.add.at(counts[tag], positions, 1)
    return {tag: np.einsum("lhp,p->lh", totals, n) / n.sum() for tag, n in counts.items() if n.any()}


# The prompts


def prepare(stories: list[Story], tokenizer: Tokenizer, context: int, settings: Settings) -> list[Prepared]:
    """Deal out the wordings. One story alone could support no claim, so it needs none of its own."""
    prepared, dealt = [], settings.wordings if len(stories) > 1 or not settings.prompts else []
    for story, wording in zip(stories, cycle(dealt or [{}]), strict=False):
        text, pairs = story.text[: 50 * context], (settings.prompts or {}, wording)  # no need to count more
        prompts, own = ({name: make_prompt(tokenizer, pair[name], text) for name in pair} for pair in pairs)
        longest = max(len(prompt.ids) for prompt in [*prompts.values(), *own.values()])
        copy = len(tokenizer.encode(text).ids) + len(story.starts) if settings.reply == "replay" else longest
        if longest + copy > context or text != story.text:
            size = f"with its prompt and its copy it takes at least {longest + copy} tokens"
            raise InputError(f"{story.name} is too long: {size}, and the limit is {context}. Cut it up.")
        words, source = pos_tags.tag_with_source(text, story.conllu, f"{story.name}.conllu")
        prepared.append(Prepared(story, words, source, prompts, own, wording))
    return prepared


def make_prompt(tokenizer: Tokenizer, template: dict[str, str], story: str) -> Prompt:
    def chat(text: str) -> tuple[str, Tokens]:
        turns = {"system": template.get("system"), "user": template["user"].replace("{story}", text)}
        return tokenizer.chat([{"role": role, "content": said} for role, said in turns.items() if said])

    text, tokens = chat(story)
    start = chat("\uffff")[0].find("\uffff")  # a short story might also occur in the instruction
    if template.get("system", "").strip() not in text:
        raise InputError("This model's chat template drops the system turn. Give --prompts without one.")
    if start < 0 or not text.startswith(story, start):
        raise InputError("This model's chat template alters the story. Choose another model.")
    return Prompt(tokens.ids, anchors(text, tokens, start, len(story)))


def anchors(text: str, tokens: Tokens, start: int, length: int) -> list[int | None]:
    """A token such as "-known" is placed by its first letter or digit, any other by its first non-space."""
    found: list[int | None] = []
    for begin, end in tokens.offsets:
        first = re.search(r"[^\W_]", text[begin:end]) or re.search(r"\S", text[begin:end])
        at = begin + first.start() - start if first else -1
        found.append(at if 0 <= at < length else None)
    return found


# The tests. Each is paired, segmentation against control: a positive t means more in segmentation.


def run_tests(results: list[Result]) -> dict[str, Any]:
    pairs = paired([result.arrays for result in results])
    tests: dict[str, Any] = {"heads": {}, "layers": {}, "wilcoxon": {}}
    for tag, (a, b) in pairs.items():
        tests["heads"][tag] = t_test(a.mean(0).ravel(), b.mean(0).ravel(), "heads")  # Table 3
        tests["layers"][tag] = t_test(a.mean((0, 2)), b.mean((0, 2)), "layers")  # Table 2, on Eq. 1
        tests["wilcoxon"][tag] = list(map(signed_ranks, a.mean(2).T, b.mean(2).T, strict=True))  # section 3.2
    # A.5. Departure: paired like the others; the paper's t = 1.96 counts a story with AUX on one side.
    means = np.array([[a.mean(), b.mean()] for a, b in pairs.values()]).reshape(-1, 2)
    tests["overall"] = t_test(means[:, 0], means[:, 1], "tags")
    tests["absent"] = [tag for tag in pos_tags.TAGS if tag not in pairs]

    # Ours. Heads and layers of one model are not independent samples, and stories are. But a placebo
    # passes that test too, so only wordings that vary with the story can support a claim.
    tests["stories"] = across_stories([[result.arrays] for result in results])
    groups = by_wording(results)
    tests["wordings"] = across_stories([[result.own for result in group] for group in groups])
    tests["no_claim"] = objection(results, groups)
    found = {tag: test["t"] for tag, test in tests["wordings"].items() if test.get("holm", 1) < ALPHA}
    tests["claims"] = {tag: "more" if t > 0 else "less" for tag, t in found.items() if not tests["no_claim"]}
    return tests


def paired(stories: list[Arrays]) -> dict[str, tuple[Array, Array]]:
    """For each tag, both conditions as [N, L, H], over the stories that have it in both."""
    pairs = {}
    for tag in sorted({tag for story in stories for tag in story["control"]}):
        if having := [story for story in stories if all(tag in story[name] for name in CONDITIONS)]:
            a, b = (np.stack([story[name][tag] for story in having]) for name in CONDITIONS)
            pairs[tag] = a, b
    return pairs


def across_stories(groups: list[list[Arrays]]) -> dict[str, dict[str, Any]]:
    """A t-test for each tag on Eq. 3, its mean over layers and heads. A group of stories counts as one."""
    means, tests = list(map(paired, groups)), {}
    for tag in sorted({tag for group in means for tag in group}):
        a, b = np.array([[side.mean() for side in group[tag]] for group in means if tag in group]).T
        tests[tag] = t_test(a, b, "stories") | {"n": len(a), "segmentation": a.mean(), "control": b.mean()}
    defined = [test for test in tests.values() if test["p"] is not None]
    for test, corrected in zip(defined, stats.holm([test["p"] for test in defined]), strict=True):
        test["holm"] = corrected
    return tests


def by_wording(results: list[Result]) -> list[list[Result]]:
    """Stories that share the wording of either condition are one group."""
    groups: list[list[Result]] = []
    for result in (result for result in results if result.own):
        ours = result.details["wording"].items()
        shared = [g for g in groups if any(r.details["wording"][c] == text for r in g for c, text in ours)]
        groups = [group for group in groups if not any(group is other for other in shared)]
        groups.append([other for group in shared for other in group] + [result])
    return groups


def objection(results: list[Result], groups: list[list[Result]]) -> str | None:
    """Why these results could not support a claim, whatever their p-values."""
    if len(results) == 1:
        return "One story supports no claim about stories in general. Probe several, such as the bundled six."
    if len(groups) < 2:
        return "One pair of prompts supports no claim: any two wordings move attention, alike in every story."
    wordings = [group[0].details["wording"] for group in groups]
    a, b = (np.mean([len(" ".join(pair[c].values()).split()) for pair in wordings]) for c in CONDITIONS)
    if abs(a - b) > max(a, b) / 10:
        return f"Wordings of {a:.0f} and {b:.0f} words on average support no claim: length moves attention."
    return None


def t_test(a: Any, b: Any, unit: str) -> dict[str, Any]:
    try:
        t = stats.ttest_rel(a, b)
    except stats.Undefined as why:
        return {"t": None, "df": None, "p": None, "undefined": f"too few {unit}" if len(a) < 2 else str(why)}
    return {"t": t.statistic, "df": t.df, "p": t.pvalue, "effect": t.effect, "low": t.low, "high": t.high}


def signed_ranks(a: Any, b: Any) -> dict[str, Any]:
    if len(a) < 2:
        return {"w": None, "p": None, "n": len(a), "undefined": "too few stories"}
    try:
        test = stats.wilcoxon(a, b)
    except stats.Undefined as reason:
        return {"w": None, "p": None, "n": 0, "undefined": str(reason)}
    return {"w": test.statistic, "p": test.pvalue, "n": test.n}
