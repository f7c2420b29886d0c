"""One measurement in a process of its own: python -m benchmarks.jobs WORK SIDE DTYPE DEVICE STORY EVENTS

Each job loads its model, warms up, and returns the work to time, which gives how many units it did.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
lazy import transformers  # so that its memory counts only on the baseline's side

import bert
import llama
import scprg
from eventlens import files, hardware, sentences
from eventlens.extract.corpus import Corpus
from eventlens.probe import experiment, settings
lazy from benchmarks.plain import PlainSCPRG, study

BERT_BASE = scprg.PRESETS["paper"].model
type Work = Callable[[], int]
EVENTS = {"rams-predict": 128, "rams-train": 48, "wikievents-predict": 24}


def extraction(work: str, side: str, dtype: torch.dtype, device: torch.device, events: int) -> Work:
    """Both sides start from the same words and labels, so each pays for its own tokenising."""
    corpus, training = Corpus(work.split("-")[0]), work.endswith("train")
    pairs = [
        (d, e) for d, e in corpus.split("train" if training else "test").events if e.type in corpus.ontology
    ]
    count = events or EVENTS[work] * (1 if device.type == "cpu" else 6)
    pairs = pairs[:: len(pairs) // count][:count]
    if side != "plain":
        context = 300 if side == "whole" else None
        recipe = scprg.choose_recipe(corpus.train, "base", model=BERT_BASE, context=context)
        model = scprg.build(recipe, corpus.train, corpus.ontology).to(device)
        documents = [replace(document, events=[event]) for document, event in pairs]
        if training:
            optimiser = scprg.make_optimiser(model.scprg.encoder, model)
            steps = partial(scprg.steps, model, optimiser, replace(recipe, epochs=1))
            next(steps(documents[:4], dtype == torch.bfloat16))
            return lambda: len(list(steps(documents, dtype == torch.bfloat16))) * recipe.batch
        list(model.to(dtype).eval().predict(documents[:4]))
        return lambda: len(list(model.predict(documents)))

    plain = PlainSCPRG(BERT_BASE, corpus.ontology).to(device).train(training)
    optimiser = torch.optim.AdamW(plain.parameters(), 3e-5)

    def run(count: int) -> int:
        for start in range(0, count, 2):
            autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
            with torch.set_grad_enabled(training), autocast:
                labels, loss = plain([plain.example(*pair) for pair in pairs[start : start + 2]])
            labels.cpu()
            if training:
                loss.backward()
                if start % 8 == 6:  # the paper's batch of 8
                    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
                    optimiser.step()
                    optimiser.zero_grad()
        return count

    run(8 if training else 2)
    return lambda: run(len(pairs))


def probe(side: str, dtype: torch.dtype, device: torch.device, path: Path) -> Work:
    text, name = sentences.Clean(files.read_text(path)), settings.DEFAULT_MODEL
    story = settings.Story(path.stem, text.text, text.starts)
    if side in ("replay", "generate"):
        model, tokenizer = llama.Llama.from_pretrained(name, dtype, device), llama.Tokenizer(name)
        model(torch.tensor([[1, 2]], device=device))
        chosen = settings.Settings(reply=side)

        def run() -> int:
            [prepared] = experiment.prepare([story], tokenizer, model.config.context, chosen)
            return sum(
                r["reply_tokens"]
                for r in experiment.run_story(model, tokenizer, prepared, chosen).details["replies"]
            )

        return run

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs(torch.tensor([[1, 2]], device=device))
    return partial(study, theirs, their_tokenizer, story.text, 10 if side == "lookup" else None)


def model_alone(work: str, side: str, dtype: torch.dtype, device: torch.device) -> Work:
    """The model file with nothing around it, against transformers with fused attention."""
    name, ours = settings.DEFAULT_MODEL, side == "ours"
    if work == "bert-forward":
        model = (
            bert.Bert.from_pretrained(BERT_BASE)
            if ours
            else transformers.AutoModel.from_pretrained(BERT_BASE)
        )
        model, ids = model.to(device, dtype), torch.randint(1000, 9000, (4, 192), device=device)
        mask = torch.arange(192, device=device) < torch.tensor([[192], [180], [170], [160]], device=device)
        return lambda: (model(ids, mask).hidden if ours else model(ids, mask)[0]).cpu().size(0) * 192
    if ours:
        model = llama.Llama.from_pretrained(name, dtype, device)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    if work == "llama-forward":
        ids = torch.randint(1000, 9000, (1, 512), device=device)
        return lambda: model(ids).logits[..., 0].cpu().size(1)
    prompt = (
        llama.Tokenizer(name).chat([{"role": "user", "content": "Tell me about the history of tea."}])[1].ids
    )
    if ours:
        return lambda: len(list(model.generate(prompt, 48)))
    ids = torch.tensor([prompt], device=device)
    return lambda: (
        model.generate(ids, min_new_tokens=48, max_new_tokens=48, do_sample=False).size(1) - len(prompt)
    )


def peak_megabytes() -> float:
    if sys.platform == "win32":  # which has no `resource`
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(work: str, side: str, precision: str, on: str, story: str, events: str) -> None:
    device, dtype, alone = torch.device(on), getattr(torch, precision), work.startswith(("bert", "llama"))
    if side in ("ours", "whole", "replay", "generate") and not alone:
        hardware.for_command(
            on, None, few_kernels=work in EVENTS
        )  # what the commands set up, and the model files alone do not
    if alone:
        job = torch.inference_mode()(model_alone(work, side, dtype, device))
    elif work in EVENTS:
        job = extraction(work, side, dtype, device, int(events))
    else:
        job = probe(
            side, dtype, device, files.SAMPLES / "stories/parcel.txt" if work == "long-probe" else Path(story)
        )
    loaded, times = peak_megabytes(), []
    for _ in range(4 if alone else 1):
        start = time.perf_counter()
        units = job()
        times.append(time.perf_counter() - start)
    peak = peak_megabytes()
    print(json.dumps({"seconds": min(times), "units": units, "peak": peak, "growth": peak - loaded}))


if __name__ == "__main__":
    main(*sys.argv[1:])
