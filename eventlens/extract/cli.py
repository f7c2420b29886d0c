"""The command line of scprg.py. Modules that need torch are imported only by the tasks that use them."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import data
from eventlens import console, files
from eventlens.console import number
from eventlens.extract import score
from eventlens.extract.corpus import Corpus, Split
from eventlens.extract.recipe import MAX_CONTEXT, PRESETS

EXAMPLES = """examples:
  %(prog)s --dataset sample                        train in a few minutes, with no data to download
  %(prog)s --dataset rams --without stcp           an ablation of the paper's Table 4
  %(prog)s --dataset own --model runs/rams-quick   start from what an earlier run learned
  %(prog)s --checkpoint runs/sample-quick --text "Police arrested Ana Reyes in Dover."
  %(prog)s --checkpoint runs/sample-quick --predict article.txt --out article
  %(prog)s --dataset rams --score runs/rams-quick/test.predictions.jsonl
"""
PARTS = ["stcp", "rlig", "ase"]
RECIPE = ["model", "epochs", "seed", "without", "pooling", "context"]


def make_parser() -> console.Parser:
    parser = console.Parser(
        "%(prog)s --dataset NAME [--score FILE] [options]\n"
        "       %(prog)s --checkpoint RUN (--text TEXT | --predict FILE ...) [options]",
        "SCPRG finds who did what to whom in a document.",
        EXAMPLES,
    )
    add = parser.add_argument_group("train (the same command resumes)").add_argument
    add("--dataset", metavar="NAME", help="rams, wikievents, sample, or a folder of your own files")
    add("--data", type=Path, metavar="PATH", help="the folder or archive that holds rams or wikievents")
    add("--preset", choices=PRESETS, help="(default: quick on a CPU, base on a GPU, or that of --model RUN)")
    add("--model", metavar="NAME", help="start from another BERT or RoBERTa (hub name or folder), or a run")
    add("--epochs", type=number(int, 1), metavar="N", help="(default: the preset's; more for small data)")
    add("--limit", type=number(int, 1), metavar="N", help="keep the first N events of every split")
    add("--seed", type=number(int, 0), metavar="N", help="(default: 0)")
    parts = "ablate the pooling of clue words (stcp), role guidance (rlig) or span exclusion (ase)"
    add("--without", nargs="+", action="extend", type=str.lower, choices=PARTS, help=parts)
    add("--pooling", choices=["sum", "softmax"], help="how Eq. 3, 4 and 6 normalise (default: sum)")
    add("--context", type=number(int, 1, MAX_CONTEXT), metavar="N", help="words read each side of a trigger")
    add("--out", type=Path, metavar="DIR", help="the run folder, or where predictions go (default: in runs/)")
    add = parser.add_argument_group("find events with a finished run").add_argument
    add("--checkpoint", type=Path, metavar="RUN", help="its folder")
    add("--text", help="a text to read")
    add("--predict", nargs="+", type=Path, metavar="FILE", help="text files or folders, or one data set file")
    add("--trigger", metavar="WORDS", help="the words that name the event (default: found)")
    add("--event", metavar="TYPE", help="its type (default: predicted)")
    add = parser.add_argument_group("score any system's predictions").add_argument
    add("--score", type=Path, metavar="FILE", help="in the official scorer's format; needs --dataset")
    add("--split", choices=["dev", "test"], help="(default: the one that the file is for)")
    parser.add_common()
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    options = {  # the option that names a task -> the task, what it needs, and what else it reads
        "score": (score_file, "dataset", "data limit split"),
        "text": (predict, "checkpoint", "trigger event out"),
        "predict": (predict, "checkpoint", "trigger event out"),
        "dataset": (train, "dataset", f"data preset limit out {' '.join(RECIPE)}"),
    }
    for name, (task, needed, used) in options.items():
        if getattr(args, name) is not None:
            if getattr(args, needed) is None:
                parser.error(f"--{name} needs --{needed}")
            title = "training" if task is train else f"--{name}"
            parser.refuse_unused(args, title, f"{name} {needed} {used}")
            return console.run(task, args)
    parser.error("say what to do: --dataset to train, or --checkpoint with --text or --predict")


def note_missing_heads(corpus: Corpus, splits: Sequence[Split]) -> None:
    if any(split.parents is None for split in splits):
        console.note(
            "Head F1 is left out: it needs a parse of these documents. With spaCy installed, run\n"
            "  python -m pos_tags.precompute heads DEV_FILE TEST_FILE\n"
            f"on the files in {corpus.folder}, then --score."
        )


def train(args: argparse.Namespace) -> None:
    corpus = Corpus(args.dataset, args.data, args.limit)
    note_missing_heads(corpus, list(corpus.held_out.values()))
    args.without = args.without and tuple(sorted(set(args.without)))
    changes = {name: getattr(args, name) for name in RECIPE if getattr(args, name) is not None}
    from eventlens.extract import run

    metrics, folder = run.run(corpus, args.preset, changes, args.out, args.device, args.dtype)
    text = console.table(score.table({name: metrics[name] for name in corpus.held_out}))
    name, split = list(corpus.held_out.items())[-1]
    example = held_out_example(split, score.read_predictions(folder / f"{name}.predictions.jsonl", split))
    origin = " (model-written and model-labelled)" * (corpus.name == "sample")
    console.note(f"Report: {folder / 'report.html'}")
    text += f"\n\nA held-out item{origin}:\n{example}"
    console.show(metrics | {"folder": str(folder)}, text, args.json)


def held_out_example(split: Split, predictions: score.Predictions) -> str:
    """The first sentences in which anything was found: their events, and what is right, wrong or missed."""
    document, first = next(((d, e) for d, e in split.events if predictions[e.key]), split.events[0])
    words, here = document.words, document.sentence[first.trigger[0]]
    near = [index for index, sentence in enumerate(document.sentence) if abs(sentence - here) <= 2]
    lines = [" ".join(words[index] for index in near)]
    for event in (event for event in document.events if event.trigger[0] in near):
        lines.append(f'{event.type}: "{" ".join(words[slice(*event.trigger)])}"')
        gold = {(a.span, a.role.casefold()) for a in event.arguments}
        found = {(a.span, a.role.casefold()) for a in predictions[event.key]}
        for span, role in sorted(gold | found):
            verdict = "missed" if (span, role) not in found else "right" if (span, role) in gold else "wrong"
            lines.append(f"  {verdict:<7} {role:<14} {' '.join(words[slice(*span)])}")
    return "\n".join(lines)


def score_file(args: argparse.Namespace) -> None:
    corpus, keys = Corpus(args.dataset, args.data, args.limit), score.predicted_keys(args.score)
    names = [args.split] if args.split else [name for name in ("test", "dev") if corpus.has(name)] or ["test"]
    splits = {name: corpus.split(name) for name in names}
    shared = {name: len(keys & {event.key for _, event in split.events}) for name, split in splits.items()}
    name = max(shared, key=shared.__getitem__)
    if len(shared) > 1 and min(shared.values()) == shared[name] > 0:
        raise ValueError(f"{args.score} fits both dev and test. Say which with --split.")
    split = splits[name]
    predictions = score.read_predictions(args.score, split)
    if missing := len(split.events) - len(predictions):
        console.note(f"{missing} of the {len(split.events)} {name} events have no line, and count as missed.")
    note_missing_heads(corpus, [split])
    scores = score.score(split, predictions)
    tables = [
        score.table({name: scores}),
        score.rows("Sentence distance", scores["by_distance"]),
        score.rows("Role", scores["by_role"]),
    ]
    console.show(scores, "\n\n".join(map(console.table, tables)), args.json)


def is_data_file(path: Path) -> bool:
    first = next(line for line in files.read_lines(path, data.MAX_BYTES) if line.strip())
    return path.suffix.lower() in data.SUFFIXES or bool(re.match(r'\s*\[?\s*\{\s*"', first))


def predict(args: argparse.Namespace) -> None:
    paths = files.text_files(args.predict or [])
    is_data = any(map(is_data_file, paths))
    if is_data and (len(paths) > 1 or args.trigger or args.event):
        raise ValueError(
            "A data set file gives its own triggers and types. Predict one at a time, without them."
        )
    if not paths and not args.text.strip():
        raise ValueError("The text is empty. Write it after --text.")
    texts = {} if is_data else {str(path): files.read_text(path) for path in paths} or {"": args.text}
    from eventlens.extract import predict, text

    extractor = text.Extractor(args.checkpoint, args.device, args.dtype)
    if is_data:
        console.show(*predict.data_file(extractor, paths[0], args.out), args.json)
    else:
        console.show(*predict.plain_texts(extractor, texts, args.trigger, args.event, args.out), args.json)
