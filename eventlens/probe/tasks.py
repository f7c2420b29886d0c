"""The tasks of llama.py that need a model: --probe, --segment and --prompt."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tokenizers.decoders
import torch
from tqdm import tqdm

import llama
from eventlens import console, files, hardware
from eventlens.probe import experiment, results, segment
from eventlens.probe.settings import Settings, Story

Hardware = tuple[torch.device, torch.dtype]


def load(name: str, device: torch.device, dtype: torch.dtype) -> llama.Llama:
    console.note(f"Loading {name} ({hardware.describe(device, dtype)}).")
    return llama.Llama.from_pretrained(name, dtype, device)


def digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def probe(
    stories: list[Story], settings: Settings, out: Path | None, on: Hardware
) -> tuple[list[results.Result], Path]:
    """Run each story that the folder does not already hold, and save it as it finishes."""
    config, tokenizer = llama.Config.from_pretrained(settings.model), llama.Tokenizer(settings.model)
    prepared = [experiment.prepare(story, tokenizer, config.context, settings) for story in stories]
    recorded = asdict(settings) | {"dtype": str(on[1]).removeprefix("torch.")}
    name = stories[0].name if len(stories) == 1 else f"{len(stories)}-stories"
    folder = files.writable(out or Path("probes", f"{name}-{digest(recorded, stories)[:6]}"))
    results.check_ours(folder)

    # A name is not enough to know a model by: a folder's weights can be trained further.
    weights = [(path.stat().st_size, path.stat().st_mtime_ns) for path in llama.weight_files(settings.model)]
    keys = {p.story.name: digest(recorded, config, weights, p) for p in prepared}
    waiting = [p for p in prepared if results.details(folder, p.story.name).get("key") != keys[p.story.name]]
    if len(waiting) < len(prepared):
        console.note(f"Reusing {len(prepared) - len(waiting)} of {len(prepared)} stories from {folder}.")
    if waiting:
        model = load(settings.model, *on)
        for each in tqdm(waiting, desc="Probing", unit="story"):
            result = experiment.run_story(model, tokenizer, each, settings)
            result.details |= {"key": keys[result.story], "settings": recorded}
            results.save(folder, result)
    return [results.load(folder, story.name) for story in stories], folder


def segment_story(words: list[str], settings: Settings, on: Hardware) -> dict[int, float]:
    model = load(settings.model, *on)
    return segment.boundaries(model, llama.Tokenizer(settings.model), words, settings.strength)


def answer(prompt: str, max_tokens: int, settings: Settings, on: Hardware, live: bool) -> dict[str, Any]:
    """The model's reply to one message. If `live`, it is printed as it comes."""
    config, tokenizer = llama.Config.from_pretrained(settings.model), llama.Tokenizer(settings.model)
    ids = tokenizer.chat([{"role": "user", "content": prompt}])[1].ids
    if len(ids) >= config.context:
        raise ValueError(
            f"The prompt takes {len(ids)} tokens, and the model's limit is {config.context}. Shorten it."
        )
    room = min(max_tokens, config.context - len(ids))
    model, reply = load(settings.model, *on), []
    stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)  # a character may span tokens
    for token in model.generate(ids, room, tokenizer.stop, settings.temperature, settings.seed):
        reply.append(token)
        if live:
            print(console.inert(stream.step(tokenizer.backend, token) or ""), end="", flush=True)
    if len(reply) == room:
        console.note(f"\nThe reply was stopped at {room} tokens; see --max-tokens.")
    return {"reply": tokenizer.decode(reply), "prompt_tokens": len(ids), "reply_tokens": len(reply)}
