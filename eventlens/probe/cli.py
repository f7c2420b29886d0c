"""The command line of llama.py. Modules that need torch are lazy: only the tasks that use them wait."""

import argparse
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm
lazy from tokenizers.decoders import DecodeStream

import data
from eventlens import InputError, console, files, sentences, viewer
from eventlens.console import number
from eventlens.probe import experiment, folder, settings
from eventlens.probe.settings import CONDITIONS, Settings, Story
lazy import llama
lazy from eventlens import hardware
lazy from eventlens.probe import readers
lazy from eventlens.probe.segment import measure

EXAMPLES = """examples:
  %(prog)s --probe story.txt                   the study on one story
  %(prog)s --probe                             on the six bundled stories, with the test of wordings
  %(prog)s --probe stories/ --reply generate --temperature 0.1 --align ids    the authors' method
  %(prog)s --analyse probes/story-1a2b3c       the tests again, from saved arrays
  %(prog)s --segment story.txt --strength 1    fewer, larger events
  %(prog)s --segment --out boundaries          the heads that track events, on the bundled stories
  %(prog)s --attention "Ann woke. She left."   a page that shows every head
  %(prog)s --prompt "What is an event?"
"""
LONGEST_SENTENCE = 60  # words in a text with no sentence end; 300 more for each end
SOURCES = ["llama.py", "pos_tags/*.py", "eventlens/sentences.py", "eventlens/probe/[es]*.py"]  # of the arrays


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser("What does Llama attend to when it cuts a story into events?", EXAMPLES)
    add = parser.add_argument_group("run the attention study (the first choice is the default)").add_argument
    add("--probe", nargs="*", type=Path, metavar="STORY", help="text files or folders (default: six bundled)")
    add("--reply", choices=["replay", "generate"], default="replay", help="an exact copy, or the model's own")
    add("--align", choices=["offsets", "ids"], default="offsets", help="how words find their tokens")
    add("--measure", choices=["received", "output"], default="received", help="weights, or Eq. 2's norm")
    add("--prompts", type=Path, metavar="FILE", help="another pair of prompts, or a list of pairs, as JSON")
    add("--analyse", type=Path, metavar="DIR", help="redo the tests and the report, with no model")
    add = parser.add_argument_group("cut stories into events").add_argument
    add("--segment", nargs="*", type=Path, metavar="STORY", help="as for --probe, and of any length")
    add("--marks", type=Path, metavar="FILE", help="readers' boundaries, as CSV: story, reader, word")
    strength = f"the weakest boundary kept: higher is coarser, lower is finer (default: {settings.STRENGTH})"
    add("--strength", type=number(float, -10, 10), default=settings.STRENGTH, metavar="Z", help=strength)
    add = parser.add_argument_group("look and generate").add_argument
    add("--attention", metavar="TEXT", help="write a page that shows each head's attention on this text")
    add("--prompt", metavar="TEXT", help="a message for the model to answer")
    add("--max-tokens", type=number(int, 1), default=256, metavar="N", help="of the answer (default: 256)")
    add("--temperature", type=number(float, 0, 100), default=0.0, metavar="T", help="(default: 0, greedy)")
    add("--seed", type=number(int, 0), default=0, metavar="N", help="for sampling (default: 0)")
    add = parser.add_common().add_argument
    add("--model", metavar="NAME", help="a hub name or folder (default: SmolLM2-135M; -360M for --segment)")
    add("--out", type=Path, metavar="DIR", help="where the results go (default: a folder under probes/)")

    args = parser.parse_args(argv)
    args.model = args.model or (settings.DEFAULT_MODEL if args.segment is None else settings.SEGMENT_MODEL)
    parser.set_defaults(model=settings.DEFAULT_MODEL)
    replying = "temperature seed" if args.reply == "generate" else "strength"
    tasks = {
        "probe": (probe, "", f"model reply align measure prompts out {replying}"),
        "analyse": (analyse, "", "out"),
        "segment": (segment, "", "model strength marks out"),
        "attention": (attention, "", "model out"),
        "prompt": (prompt, "", "model max_tokens temperature seed"),
    }
    return parser.dispatch(args, tasks)


def read_stories(paths: list[Path]) -> dict[Path, sentences.Clean]:
    stories: dict[Path, sentences.Clean] = {}
    for path in files.text_files(paths or [files.SAMPLES / "stories"]):
        story = sentences.Clean(files.read_text(path))
        sentences.check_readable(story.text, str(path))
        if not story.words:
            raise InputError(f"{path} holds no words.")
        for other in stories:
            if other.stem.casefold() == path.stem.casefold():
                raise InputError(f"Two stories are called {path.stem}. Rename one: results go by name.")
            if stories[other].text == story.text:
                raise InputError(f"{path} is the same story as {other}. Leave one out: it would count twice.")
        stories[path] = story
    return stories


def read_prompts(path: Path) -> dict[str, Any]:
    """The settings that a file of prompts stands for: one pair for all stories, or a list to deal out."""

    def parse(pair: dict[str, Any]) -> settings.Pair:
        if any(pair[name]["user"].count("{story}") != 1 for name in CONDITIONS):
            raise InputError("each user prompt must hold {story} exactly once")
        return {c: {"system": pair[c].get("system", "") + "", "user": pair[c]["user"]} for c in CONDITIONS}

    pairs = list(data.records(unicodedata.normalize("NFC", files.read_text(path)), str(path), parse, "probe"))
    if not pairs:
        raise InputError(f"{path} holds no pair of prompts. See docs/probe.md.")
    return {"prompts": None, "wordings": pairs} if len(pairs) > 1 else {"prompts": pairs[0], "wordings": []}


def load(args: argparse.Namespace, on: Any = None) -> Any:
    device, dtype = on or hardware.for_command(args.device, args.dtype)
    console.note(f"Loading {args.model} ({device}, {hardware.name(dtype)}).")
    return llama.Llama.from_pretrained(args.model, dtype, device)


def probe(args: argparse.Namespace) -> None:
    """Run each story that the folder does not already hold, and save it as it finishes."""
    stories = []
    for path, story in read_stories(args.probe).items():
        if (tags := path.with_suffix(".conllu")).is_file():  # they spell the story unmended
            text = sentences.collapse(story.given)
            stories.append(Story(path.stem, text, sentences.starts(text.split()), files.read_text(tags)))
        else:
            stories.append(Story(path.stem, story.text, story.starts))
    options = args.model, args.reply, args.align, args.measure, args.temperature, args.seed, args.strength
    chosen = Settings(*options, **read_prompts(args.prompts) if args.prompts else {})
    on = hardware.for_command(args.device, args.dtype)
    config, tokenizer = llama.Config.from_pretrained(args.model), llama.Tokenizer(args.model)
    prepared = experiment.prepare(stories, tokenizer, config.context, chosen)
    recorded, code = asdict(chosen) | {"dtype": hardware.name(on[1])}, files.code_digest(*SOURCES)
    name = stories[0].name if len(stories) == 1 else f"{len(stories)}-stories"
    wanted = args.out or Path("probes", f"{name}-{files.digest(recorded, stories)[:6]}")
    for out in files.numbered(wanted):
        if all(folder.details(out, story).get("code") == code for story in folder.stories(out)):
            break
        console.note(f"{out} holds results of other code, and is kept as it is.")

    # A name is not enough to know a model by: a folder's weights can be trained further.
    weights = [(path.stat().st_size, path.stat().st_mtime_ns) for path in llama.weight_files(args.model)]
    keys = {p.story.name: files.digest(recorded, code, config, weights, p) for p in prepared}
    with files.lock(out):
        folder.check_ours(out)
        same = [name for name in keys if folder.details(out, name).get("key") == keys[name]]
        waiting = [p for p in prepared if p.story.name not in same or folder.missing(out, p.story.name)]
        if len(waiting) < len(prepared):
            console.note(f"Reusing {len(prepared) - len(waiting)} of {len(prepared)} stories from {out}.")
        if waiting:
            model = load(args, on)
            for each in tqdm(waiting, desc="Probing", unit="story"):
                result = experiment.run_story(model, tokenizer, each, chosen)
                result.details |= {"key": keys[result.story], "settings": recorded, "code": code}
                folder.save(out, result)
        results = [folder.load(out, name) for name in keys]
        console.show(*folder.publish(results, experiment.run_tests(results), out), args.json)


def analyse(args: argparse.Namespace) -> None:
    results = folder.load_all(args.analyse)
    out = files.writable(args.out or files.unused(Path("probes", f"{args.analyse.resolve().name}-analysis")))
    if (folder.stories(out) or (out / "results.json").exists()) and not out.samefile(args.analyse):
        raise InputError(f"{out} holds another probe or analysis. Name another folder with --out.")
    with files.lock(out):
        folder.check_ours(out)
        console.show(*folder.publish(results, experiment.run_tests(results), out), args.json)


def segment(args: argparse.Namespace) -> None:
    stories = {path.stem: story for path, story in read_stories(args.segment).items()}
    for name, story in stories.items():
        if len(story.words) > LONGEST_SENTENCE * (1 + 5 * len(story.starts)):
            size = f"{name} has {len(story.words)} words and {len(story.starts) or 'no'} sentence ends"
            raise InputError(f"{size}, where events are cut. Add full stops, or a capital on each line.")
    marks, found = readers.read_marks(args.marks, stories) if args.marks else {}, {}
    out = args.out and files.writable(args.out, "gaps.csv", "report.html")
    # Products in bfloat16 move a strength by about 0.04, enough to tip a close gap. So it only stores.
    args.dtype = args.dtype or "float32"
    model, tokenizer = hardware.compute_in_float32(load(args)), llama.Tokenizer(args.model)
    with tqdm(desc="Gaps", total=sum(len(s.starts) for s in stories.values()), leave=False, delay=2) as bar:
        for name, story in stories.items():
            gaps = measure(model, tokenizer, story.words, story.starts, bar.update)
            found[name] = readers.Segmented(story, gaps, args.strength, marks.get(name))
    console.show(*readers.publish(found, bool(marks), out), args.json)


def attention(args: argparse.Namespace) -> None:
    tokenizer = llama.Tokenizer(args.model)
    tokens = len(tokenizer.encode(args.attention, start_token=True).ids)
    viewer.command(args, tokens, lambda: load(args).attention(tokenizer, args.attention))


def prompt(args: argparse.Namespace) -> None:
    """The model's reply to one message, printed as it comes."""
    if not args.prompt.strip():
        raise InputError("The prompt is empty. Write a message after --prompt.")
    context, tokenizer = llama.Config.from_pretrained(args.model).context, llama.Tokenizer(args.model)
    ids = tokenizer.chat([{"role": "user", "content": args.prompt}])[1].ids
    if len(ids) >= context:
        raise InputError(f"The prompt takes {len(ids)} tokens, and the limit is {context}. Shorten it.")
    room, reply = min(args.max_tokens, context - len(ids)), []
    stream = DecodeStream(skip_special_tokens=True)  # a character may span tokens
    for token in load(args).generate(ids, room, tokenizer.stop, args.temperature, args.seed):
        reply.append(token)
        if not args.json:
            print(console.inert(stream.step(tokenizer.backend, token) or ""), end="", flush=True)
    if len(reply) == room:
        console.note(f"\nThe reply was stopped at {room} tokens; see --max-tokens.")
    sizes = {"prompt_tokens": len(ids), "reply_tokens": len(reply)}
    console.show({"reply": tokenizer.decode(reply), **sizes}, "", args.json)
