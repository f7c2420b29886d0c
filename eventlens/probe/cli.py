"""The command line of llama.py. Modules that need torch are imported only by the tasks that use them."""

import argparse
import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from eventlens import console, files, sentences
from eventlens.console import number
from eventlens.probe import settings
from eventlens.probe.settings import Settings

EXAMPLES = """examples:
  %(prog)s --probe story.txt                   the study on one story
  %(prog)s --probe                             on the six bundled stories
  %(prog)s --probe stories/ --reply generate --temperature 0.1 --align ids    the authors' method
  %(prog)s --analyse probes/story-1a2b3c       the tests again, from saved arrays
  %(prog)s --segment story.txt --strength 1    fewer, larger events
  %(prog)s --prompt "What is an event?"
"""
LONGEST_SENTENCE = 300  # words; a text whose sentences average more has lost its punctuation


def make_parser() -> console.Parser:
    parser = console.Parser(
        "%(prog)s (--probe [STORY ...] | --analyse DIR | --segment STORY | --prompt TEXT) [options]",
        "Which parts of speech does Llama attend to when it cuts a story into events?",
        EXAMPLES,
    )
    add = parser.add_argument_group("run the attention study").add_argument
    add("--probe", nargs="*", type=Path, metavar="STORY", help="text files or folders (default: six bundled)")
    for option, choices, meaning in [
        ("--reply", ["replay", "generate"], "an exact copy (default), or the model's own"),
        ("--align", ["offsets", "ids"], "how words find their tokens (default: offsets)"),
        ("--measure", ["received", "output"], "attention received (default), or Eq. 2's norm"),
    ]:
        add(option, choices=choices, default=choices[0], help=meaning)
    add("--prompts", type=Path, metavar="FILE", help="two other prompts, as JSON")
    add("--analyse", type=Path, metavar="DIR", help="redo the tests and the report, with no model")
    add("--out", type=Path, metavar="DIR", help="where the results go (default: a folder under probes/)")
    add = parser.add_argument_group("cut a story into events").add_argument
    add("--segment", type=Path, metavar="STORY", help="a text file of any length")
    strength = f"the weakest boundary kept: higher is coarser, lower is finer (default: {settings.STRENGTH})"
    add("--strength", type=number(float, -10, 10), default=settings.STRENGTH, metavar="Z", help=strength)
    add = parser.add_argument_group("generate").add_argument
    add("--prompt", metavar="TEXT", help="a message for the model to answer")
    add("--max-tokens", type=number(int, 1), default=256, metavar="N", help="of the answer (default: 256)")
    add("--temperature", type=number(float, 0, 100), default=0.0, metavar="T", help="(default: 0, greedy)")
    add("--seed", type=number(int, 0), default=0, metavar="N", help="for sampling (default: 0)")
    model = "a hub name or folder (default: %(default)s; the paper's is meta-llama/Meta-Llama-3-8B-Instruct)"
    parser.add_common().add_argument("--model", default=settings.DEFAULT_MODEL, metavar="NAME", help=model)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    replying = "temperature seed" if args.reply == "generate" else "strength"
    options = {  # the option that names a task -> the task, and what else it reads
        "probe": (probe, f"model reply align measure prompts out {replying}"),
        "analyse": (analyse, "out"),
        "segment": (segment, "model strength"),
        "prompt": (prompt, "model max_tokens temperature seed"),
    }
    for name, (task, used) in options.items():
        if getattr(args, name) is not None:
            title = f"--probe --reply {args.reply}" if task is probe else f"--{name}"
            parser.refuse_unused(args, title, f"{name} {used}")
            return console.run(task, args)
    parser.error("say what to do: --probe, --analyse, --segment or --prompt")


def settings_of(args: argparse.Namespace) -> Settings:
    prompts = settings.read_prompts(args.prompts) if args.prompts else settings.PROMPTS
    return Settings(
        args.model, args.reply, args.align, args.measure, args.temperature, args.seed, args.strength, prompts
    )


def probe(args: argparse.Namespace) -> None:
    stories, chosen = settings.read_stories(args.probe), settings_of(args)
    from eventlens import hardware
    from eventlens.probe import report, tasks

    results, folder = tasks.probe(stories, chosen, args.out, hardware.choose(args.device, args.dtype))
    console.show(*report.publish(results, folder), args.json)


def analyse(args: argparse.Namespace) -> None:
    from eventlens.probe import report, results

    found = results.load_all(args.analyse)
    folder = files.writable(args.out or Path("probes", f"{args.analyse.resolve().name}-analysis"))
    results.check_ours(folder)
    if any(folder.glob("*_seg")) and not folder.samefile(args.analyse):
        raise ValueError(f"{folder} holds another probe. Name another folder with --out.")
    console.show(*report.publish(found, folder), args.json)


def segment(args: argparse.Namespace) -> None:
    story = unicodedata.normalize("NFC", files.read_text(args.segment))
    words = sentences.collapse(story).split()
    if len(words) > LONGEST_SENTENCE * (1 + (ends := len(sentences.starts(words)))):
        raise ValueError(
            f"{args.segment} has {len(words)} words and {ends or 'no'} sentence ends. Events are cut only "
            "between sentences, so add full stops and capitals."
        )
    from eventlens import hardware
    from eventlens.probe import tasks
    from eventlens.probe.segment import events

    boundaries = tasks.segment_story(words, settings_of(args), hardware.choose(args.device, args.dtype))
    # The model read "passer-by" as one word, where text.split() may see two. Count them as it does.
    sizes = [1 + word.count("\0") for word in sentences.WRAPPED_HYPHEN.sub("\0", story).split()]
    as_split = list(accumulate(sizes, initial=0))
    starts, strengths = [as_split[word] for word in boundaries], list(boundaries.values())
    texts = events(story.split(), starts)
    titles = [
        "[Event 1]",
        *(f"[Event {i}, boundary strength {z:.1f}]" for i, z in enumerate(strengths, start=2)),
    ]
    text = "\n\n".join(f"{title}\n{event}" for title, event in zip(titles, texts, strict=True))
    console.show({"boundaries": starts, "strengths": strengths, "events": texts}, text, args.json)


def prompt(args: argparse.Namespace) -> None:
    if not args.prompt.strip():
        raise ValueError("The prompt is empty. Write a message after --prompt.")
    from eventlens import hardware
    from eventlens.probe import tasks

    on = hardware.choose(args.device, args.dtype)
    answer = tasks.answer(args.prompt, args.max_tokens, settings_of(args), on, live=not args.json)
    console.show(answer, "", args.json)
