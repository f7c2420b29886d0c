"""The command line of scprg.py. Modules that need torch are lazy: only the tasks that use them wait."""

import argparse
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import data
from eventlens import InputError, Unreadable, console, files
from eventlens.console import number
from eventlens.extract import labels, score, text
from eventlens.extract.corpus import Corpus, Split
lazy from eventlens import hardware
lazy from eventlens.extract import report, run

EXAMPLES = """examples:
  %(prog)s --dataset sample                        train in a few minutes, with no data to download
  %(prog)s --dataset rams --without stcp           an ablation of the paper's Table 4
  %(prog)s --dataset own --model runs/rams-quick   start from what an earlier run learned
  %(prog)s --checkpoint runs/sample-quick --text "Police arrested Ana Reyes in Dover."
  %(prog)s --checkpoint runs/sample-quick --predict article.txt --out article
  %(prog)s --dataset rams --score runs/rams-quick/test.predictions.jsonl [--against OTHER]
"""
PARTS = ["stcp", "rlig", "ase"]
RECIPE = ["model", "epochs", "seed", "without", "pooling", "context"]
OUTPUTS = ["predictions.jsonl", "events.csv", "events.html"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser("SCPRG finds who did what to whom in a document.", EXAMPLES)
    add = parser.add_argument_group("train (the same command resumes)").add_argument
    add("--dataset", metavar="NAME", help="rams, wikievents, sample, or your own labels: a file or a folder")
    add("--data", type=Path, metavar="PATH", help="the folder or archive that holds rams or wikievents")
    add("--preset", metavar="NAME", help="quick, base, large or paper (default: by --model or device)")
    add("--model", metavar="NAME", help="start from another BERT or RoBERTa (hub name or folder), or a run")
    add("--epochs", type=number(int, 1), metavar="N", help="(default: the preset's; more for small data)")
    add("--limit", type=number(int, 1), metavar="N", help="keep the first N events of every split")
    add("--seed", type=number(int, 0), metavar="N", help="(default: 0)")
    parts = "ablate the pooling of clue words (stcp), role guidance (rlig) or span exclusion (ase)"
    add("--without", nargs="+", action="extend", type=str.lower, choices=PARTS, help=parts)
    add("--pooling", choices=["sum", "softmax"], help="how Eq. 3, 4 and 6 normalise (default: sum)")
    add("--context", type=number(int, 1, 1000), metavar="N", help="words read each side of a trigger")
    add("--out", type=Path, metavar="DIR", help="the run folder, or where predictions go (default: in runs/)")
    add = parser.add_argument_group("find events with a finished run").add_argument
    add("--checkpoint", type=Path, metavar="RUN", help="its folder")
    add("--text", help="a text to read")
    add("--predict", nargs="+", type=Path, metavar="FILE", help="text files or folders, or one data set file")
    add("--trigger", metavar="WORDS", help="the words that name the event (default: found)")
    add("--event", metavar="TYPE", help="its type (default: predicted)")
    add = parser.add_argument_group("score any system's predictions").add_argument
    add("--score", type=Path, metavar="FILE", help="in the official scorer's format; needs --dataset")
    add("--against", type=Path, metavar="FILE", help="other predictions: is the difference more than luck?")
    add("--split", choices=["dev", "test"], help="(default: the one that the file is for)")
    parser.add_common()

    tasks = {
        "score": (score_file, "dataset", "data limit split against"),
        "text": (predict, "checkpoint", "trigger event out"),
        "predict": (predict, "checkpoint", "trigger event out"),
        "dataset": (train, "", f"data preset limit out {' '.join(RECIPE)}"),
    }
    return parser.dispatch(parser.parse_args(argv), tasks)


def train(args: argparse.Namespace) -> None:
    corpus = Corpus(args.dataset, args.data, args.limit)
    corpus.check()
    args.without = args.without and tuple(sorted(set(args.without)))
    changes = {name: getattr(args, name) for name in RECIPE if getattr(args, name) is not None}
    on = hardware.for_command(args.device, args.dtype, few_kernels=True)
    metrics, folder = run.run(corpus, args.preset, changes, args.out, on)
    name, split = list(corpus.held_out.items())[-1]
    found = score.read_predictions(folder / f"{name}.predictions.jsonl", split)
    console.note(f"The run, with its report.html, is in {folder}.")
    shown = show_scores(metrics, []) + files.render("example.txt", split=split, found=found, name=corpus.name)
    console.show(metrics | {"folder": str(folder)}, shown.strip(), args.json)


def show_scores(splits: dict[str, Any], others: list[list[list[str]]]) -> str:
    if any("head" not in splits[name] for name in ("dev", "test") if name in splits):
        console.note("Head F1 needs a parse. With spaCy, run python -m pos_tags.precompute heads FILE ...")
    return "\n\n".join(map(console.table, [score.table(splits), *others]))


def score_file(args: argparse.Namespace) -> None:
    corpus, lines = Corpus(args.dataset, args.data, args.limit), files.read_text(args.score, labels.MAX_BYTES)
    keys = set(data.records(lines, str(args.score), lambda record: data.name_of(record["doc_key"])))
    names = [args.split] if args.split else ["test", "dev"] if corpus.file("test") else ["dev"]
    splits = {name: corpus.split(name) for name in names}
    shared = {name: len(keys & {event.key for _, event in split.events}) for name, split in splits.items()}
    name = max(shared, key=shared.__getitem__)
    if len(shared) > 1 and min(shared.values()) == shared[name] > 0:
        raise InputError(f"{args.score} fits both dev and test. Say which with --split.")
    split, predictions = splits[name], read_predictions(args.score, corpus, splits[name])
    scores = score.score(split, predictions)
    tables = [score.rows("Sentence distance", scores["by_distance"]), score.rows("Role", scores["by_role"])]
    if args.against:
        other, rows = read_predictions(args.against, corpus, split), [["Span F1", "change", "95% from", "to"]]
        for key, across in [("difference", False), ("difference_across_sentences", True)]:
            scores[key] = score.difference(split, predictions, other, across)
            rows.append([key.replace("_", " "), *(f"{value:+.2f}" for value in scores[key].values())])
        tables.append(rows)
    console.show(scores, show_scores({name: scores}, tables), args.json)


def read_predictions(path: Path, corpus: Corpus, split: Split) -> score.Predictions:
    predictions = score.read_predictions(path, split)
    if missing := len(split.events) - len(predictions):
        console.note(f"{path}: {missing} of the {len(split.events)} events have no line, and are missed.")
    roles = {a.role.casefold() for _, _, a in score.items(split, predictions)}
    roles -= {a.role.casefold() for _, _, a in score.items(split)}
    if roles and corpus.file("train"):
        roles -= {role.casefold() for known in corpus.ontology.values() for role in known}
    if roles:
        console.note(f"{path}: these roles are not in the data set: {', '.join(sorted(roles))}.")
    return predictions


def predict(args: argparse.Namespace) -> None:
    texts, is_data = {} if args.predict else {"": args.text}, False
    for path in files.text_files(args.predict or []):
        named = path.suffix.lower() in labels.SUFFIXES
        texts[str(path)] = files.read_text(path, labels.MAX_BYTES if named else files.MAX_TEXT_BYTES)
        is_data |= named or bool(re.match(r'\s*\[?\s*\{\s*"', texts[str(path)]))
    if is_data and (len(texts) > 1 or args.trigger or args.event):
        raise InputError("A data set file gives its own triggers and types. Predict it alone, without them.")
    if not args.predict and not args.text.strip():
        raise InputError("The text is empty. Write it after --text.")
    device, dtype = hardware.for_command(args.device, args.dtype, few_kernels=True)
    extractor = text.Extractor(args.checkpoint, str(device), hardware.name(dtype))
    (predict_data if is_data else predict_texts)(extractor, texts, args)


def predict_data(extractor: text.Extractor, texts: dict[str, str], args: argparse.Namespace) -> None:
    """Check the whole file, then parse it again and predict, so that few documents are held at a time."""
    [(name, content)], model = texts.items(), extractor.model
    types = Counter(event.type for document in labels.parse(content, name) for event in document.events)
    unknown = [kind for kind in types if kind.casefold() not in model.vocabulary.types]
    if not types:
        raise InputError(f"{name} holds no events. To find them, give its text as a .txt file.")
    if len(unknown) == len(types):
        raise InputError(f"This run knows none of the event types in {name}, such as {min(types)}.")
    if unknown:
        console.note(f"Events of these unknown types get no arguments: {', '.join(unknown)}.")
    path = (args.out or files.unused(Path("runs", f"{Path(name).stem}-predictions"))) / "predictions.jsonl"
    with files.lock(path.parent):
        files.writable(path.parent, path.name)
        found = tqdm(model.predict(labels.parse(content, name)), "Predicting", types.total(), unit="event")
        score.write_predictions(path, found)
    console.show({"predictions": str(path), "count": types.total()}, f"Predictions: {path}", args.json)


def predict_texts(extractor: text.Extractor, texts: dict[str, str], args: argparse.Namespace) -> None:
    """`texts` is by file name; the text of --text has the name ""."""
    readings, events = {}, []
    if args.out:
        files.writable(args.out, *OUTPUTS)
    for name, given in tqdm(texts.items(), desc="Reading", unit="file", leave=False, delay=2):
        try:
            readings[name] = extractor.read(given, args.trigger, args.event)
            events += [text.as_json(e) | ({"file": name} if name else {}) for e in readings[name].events]
        except Unreadable as error:
            if len(texts) == 1:
                raise
            console.note(f"Left out {name}: {error}")
    if not readings:
        raise InputError("Every file was left out.")
    if args.out:
        with files.lock(args.out):  # another command may have come first
            report.write_events(files.writable(args.out, *OUTPUTS), extractor.model, readings, events)
    shown = files.render("events.txt", readings=readings, several=len(texts) > 1).strip("\n")
    console.show({"events": events}, shown, args.json)
