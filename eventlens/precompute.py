"""Run spaCy ahead of time, so that nothing else needs it: python -m pos_tags.precompute --help"""

import argparse
import gzip
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from eventlens import InputError, console, files, sentences
from eventlens.extract import corpus, labels
from pos_tags import TABLES, TAGS, document_key, perceptron


@cache
def english() -> Any:
    try:
        import spacy  # type: ignore[import-not-found, unused-ignore]

        # The parser stays on even for tags: spaCy uses it to tell AUX from VERB and SCONJ from ADP.
        return spacy.load("en_core_web_sm", exclude=["ner", "lemmatizer"])
    except ImportError, OSError:
        install = "pip install spacy click && python -m spacy download en_core_web_sm"
        raise InputError(f"This needs spaCy and its English model: {install}") from None


def text_of(path: Path) -> str:
    return sentences.collapse(files.read_text(path))  # spaCy would take a line break for a token


def words_in(paths: list[Path]) -> list[list[str]]:
    return [document.words for path in paths for document in labels.read_documents(path)]


def tag_of(token: Any) -> str:
    return str(token.pos_) if token.pos_ in TAGS else "X"  # spaCy also has SPACE


def spacy_words(text: str) -> list[tuple[str, str]]:
    return [(token.text, tag_of(token)) for token in english()(text)]


def spacy_parents(words: list[str]) -> list[int]:
    """The whole document is parsed at once, and spaCy finds its sentences: published Head F1 is scored so."""
    document = type(english()(""))(english().vocab, words=[word or " " for word in words])
    return [token.head.i for token in english()(document)]


def save_table(name: str, table: object) -> None:
    content = json.dumps(table, separators=(",", ":"), sort_keys=True).encode("ascii")
    (TABLES / f"{name}.json.gz").write_bytes(gzip.compress(content, mtime=0))  # the same table, the same file


def conllu(args: argparse.Namespace) -> None:
    """Write STORY.conllu beside each story, to be used as it is or corrected by hand."""
    for story in args.paths:
        lines, text, target = [], text_of(story), story.with_suffix(".conllu")
        if target.exists():
            raise InputError(f"{target} would be overwritten. Move or delete it, or rename {story}.")
        for number, sentence in enumerate(english()(text).sents, start=1):
            lines += [f"# sent_id = {number}", f"# text = {sentence.text}"]
            for index, token in enumerate(sentence, start=1):
                parent = 0 if token.head.i == token.i else token.head.i - sentence.start + 1
                spacing = "_" if token.whitespace_ else "SpaceAfter=No"
                columns = [index, token.text, "_", tag_of(token), token.tag_, "_", parent, token.dep_.lower()]
                lines.append("\t".join(map(str, [*columns, "_", spacing])))
            lines.append("")
        files.write_text(target, "\n".join(lines) + "\n")
        console.note(f"Wrote {target}.")


def heads(args: argparse.Namespace) -> None:
    """Write or extend heads.json beside files of labels, for Head F1."""
    for path in args.paths:
        known = corpus.read_heads(target := (path if path.is_dir() else path.parent) / corpus.HEADS)
        known |= {key: spacy_parents(w) for w in words_in([path]) if (key := document_key(w)) not in known}
        files.write_text(target, json.dumps(known, separators=(",", ":")))
        console.note(f"Wrote {target}, which holds {len(known):,} documents.")


def ship_stories(args: argparse.Namespace) -> None:
    """Rebuild the shipped tags of the bundled stories."""
    save_table("stories", {document_key(t.split()): spacy_words(t) for t in map(text_of, args.paths)})


def ship_parents(args: argparse.Namespace) -> None:
    """Rebuild the shipped dependency parents from files of labels."""
    parents = {document_key(words): spacy_parents(words) for words in words_in(args.paths)}
    save_table("parents", {key: [p - index for index, p in enumerate(each)] for key, each in parents.items()})


def ship_tagger(args: argparse.Namespace) -> None:
    """Rebuild the lookup table from books (.txt) and labelled news, and measure it on every eighth book."""
    books = [text_of(path)[:80_000] for path in sorted(args.paths) if path.suffix == ".txt"]
    news = [sentences.collapse(" ".join(w)) for w in words_in([p for p in args.paths if p.suffix != ".txt"])]
    if len(books) < 2:
        raise InputError("One book is kept out to measure the table. Give at least two .txt files.")
    news = list(dict.fromkeys(news))[::2]  # RAMS's documents overlap, so half of them hold most of its words
    taught = [book for index, book in enumerate(books) if index % 8]
    save_table("tagger", table := perceptron.train([spacy_words(text) for text in taught + news]))
    spans, tags = [], []
    for book in books[::8]:
        ours = {(start, end): tag for start, end, tag in perceptron.tag_text(book, table)}
        for token in english()(book):
            spans.append((span := (token.idx, token.idx + len(token))) in ours)
            tags.append(ours.get(span) == tag_of(token))
    print(f"Of {len(spans):,} tokens, {sum(spans):,} get spaCy's span, and {sum(tags):,} its tag as well.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m pos_tags.precompute", description="Precompute with spaCy.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for task in (conllu, heads, ship_stories, ship_parents, ship_tagger):
        name = task.__name__.replace("_", "-")
        command = commands.add_parser(name, help=task.__doc__)
        command.add_argument("paths", nargs="+", type=Path, metavar="FILE")
        command.set_defaults(task=task)
    args = parser.parse_args(argv)
    return console.run(args.task, args)
