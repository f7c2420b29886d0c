"""The command line of pos_tags/precompute.py."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from eventlens import console, files, sentences
from eventlens.extract import corpus
from pos_tags import document_key, precompute


def text_of(path: Path) -> str:
    return sentences.collapse(files.read_text(path))


def words_in(paths: list[Path]) -> list[list[str]]:
    return [document.words for path in paths for document in corpus.read_documents(path)]


def conllu(args: argparse.Namespace) -> None:
    """Write STORY.conllu beside each story, to be used as it is or corrected by hand."""
    texts = {}
    for story in args.paths:
        text, target = text_of(story), story.with_suffix(".conllu")
        if target.exists() or target in texts:
            raise ValueError(f"{target} would be overwritten. Move or delete it, or rename {story}.")
        texts[target] = text
    for target, text in texts.items():
        files.write_text(target, precompute.to_conllu(text))
        console.note(f"Wrote {target}.")


def heads(args: argparse.Namespace) -> None:
    """Write or extend heads.json beside RAMS- or WikiEvents-format files, for Head F1."""
    for path in args.paths:
        target = path.with_name(corpus.HEADS)
        known = corpus.read_heads(target)
        for words in words_in([path]):
            if (key := document_key(words)) not in known:
                known[key] = precompute.spacy_parents(words)
        files.write_text(target, json.dumps(known, separators=(",", ":")))
        console.note(f"Wrote {target}, which holds {len(known):,} documents.")


def ship_stories(args: argparse.Namespace) -> None:
    """Rebuild the shipped tags of the bundled stories."""
    precompute.ship_stories([text_of(path) for path in args.paths])


def ship_parents(args: argparse.Namespace) -> None:
    """Rebuild the shipped dependency parents from RAMS- or WikiEvents-format files."""
    precompute.ship_parents(words_in(args.paths))


def ship_tagger(args: argparse.Namespace) -> None:
    """Rebuild the lookup table from books (.txt) and RAMS- or WikiEvents-format news, and measure it."""
    books = [text_of(path) for path in sorted(args.paths) if path.suffix == ".txt"]
    news = words_in([path for path in args.paths if path.suffix != ".txt"])
    print(precompute.ship_tagger(books, [sentences.collapse(" ".join(words)) for words in news]))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m pos_tags.precompute", description="Precompute with spaCy.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for task in (conllu, heads, ship_stories, ship_parents, ship_tagger):
        name = task.__name__.replace("_", "-")
        command = commands.add_parser(name, help=task.__doc__, description=task.__doc__)
        command.add_argument("paths", nargs="+", type=Path, metavar="FILE")
        command.set_defaults(task=task)
    args = parser.parse_args(argv)
    return console.run(args.task, args)
