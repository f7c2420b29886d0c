"""Run spaCy ahead of time, so that nothing else needs it: python -m pos_tags.precompute --help"""

import argparse
import json
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import charset_normalizer

from .perceptron import TAGS, Table, tag_text, train
from .shipped import document_key, save_table
from .words import Tagged

BOOK_CHARACTERS = 80_000  # the table learns from this much of each book
HELD_OUT_EVERY = 8  # every eighth book is kept out of the table, to measure it


@cache
def load_spacy() -> Callable[[str | list[str]], Any]:
    """A function from a text, or from given words, to spaCy's analysis of it."""
    try:
        import spacy  # type: ignore[import-not-found, unused-ignore]

        # The parser stays on even for tags: spaCy uses it to tell AUX from VERB and SCONJ from ADP.
        nlp = spacy.load("en_core_web_sm", exclude=["ner", "lemmatizer"])
    except (ImportError, OSError) as error:
        raise ValueError(
            "this needs spaCy and its English model. Install them with: "
            "pip install spacy click && python -m spacy download en_core_web_sm"
        ) from error
    return lambda given: nlp(given if isinstance(given, str) else spacy.tokens.Doc(nlp.vocab, words=given))


def spacy_tags(text: str) -> list[Tagged]:
    return [(token.idx, token.idx + len(token), universal_tag(token)) for token in load_spacy()(text)]


def spacy_words(text: str) -> list[tuple[str, str]]:
    return [(text[start:end], tag) for start, end, tag in spacy_tags(text)]


def spacy_parents(words: list[str]) -> list[int]:
    """The whole document is parsed at once, and spaCy finds its sentences: published Head F1 is scored so."""
    return [token.head.i for token in load_spacy()(words)]


def universal_tag(token: Any) -> str:
    return str(token.pos_) if token.pos_ in TAGS else "X"  # spaCy also has SPACE


def read_text(path: Path) -> str:
    """As eventlens/files.py decodes, which this package may not import."""
    encodings = ["utf_8", "utf_16", "cp1252"]
    fits = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=encodings, threshold=100, preemptive_behaviour=False
    )
    match = min(fits, key=lambda fit: encodings.index(fit.encoding), default=None)
    if match is None:
        raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8")
    if not str(match).strip():
        raise ValueError(f"{path} is empty; give a file with text in it")
    return str(match)


def collapse(text: str) -> str:
    """spaCy takes a line break for a token, which would make tags depend on how a text is wrapped."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_documents(path: Path) -> list[list[str]]:
    """The words of each document in a RAMS- or WikiEvents-format file."""
    text = read_text(path).strip()
    remedy = "give RAMS- or WikiEvents-format documents, as JSON lines or a JSON array"
    try:
        if text.startswith("["):
            records = json.loads(text)
        else:
            records = [json.loads(line) for line in text.split("\n") if line.strip()]
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON near {error.doc[error.pos :][:30]!r}; {remedy}") from None
    documents = []
    for number, record in enumerate(records, start=1):
        try:
            sentences = [record["tokens"]] if "tokens" in record else record["sentences"]
            words = [word for sentence in sentences if isinstance(sentence, list) for word in sentence]
        except (KeyError, TypeError):
            words = []
        if not words or not all(isinstance(word, str) and word for word in words):
            raise ValueError(f"{path}: document {number} has no list of words, or an empty word; {remedy}")
        documents.append(words)
    return documents


def write_conllu(stories: list[Path]) -> None:
    """Write STORY.conllu beside each story, to be used as it is or corrected by hand."""
    texts = {}
    for story in stories:
        text, target = collapse(read_text(story)), story.with_suffix(".conllu")
        if target.exists() or target in texts:
            raise ValueError(f"{target} would be overwritten; move or delete it, or rename {story}")
        texts[target] = text
    for target, text in texts.items():
        sentences = load_spacy()(text).sents
        content = "".join(format_sentence(sentence, number) for number, sentence in enumerate(sentences, 1))
        target.write_text(content, encoding="utf-8")
        print(f"wrote {target}")


def format_sentence(sentence: Any, number: int) -> str:
    lines = [f"# sent_id = {number}", f"# text = {sentence.text}"]
    for index, token in enumerate(sentence, start=1):
        parent = 0 if token.head.i == token.i else token.head.i - sentence.start + 1
        spacing = "_" if token.whitespace_ else "SpaceAfter=No"
        columns = [index, token.text, "_", universal_tag(token), token.tag_, "_"]
        lines.append("\t".join(map(str, [*columns, parent, token.dep_.lower(), "_", spacing])))
    return "\n".join(lines) + "\n\n"


def write_heads(files: list[Path]) -> None:
    """Write or extend heads.json beside RAMS- or WikiEvents-format files, for Head F1."""
    for path in files:
        target = path.with_name("heads.json")
        try:
            heads = json.loads(read_text(target)) if target.exists() else {}
        except json.JSONDecodeError:
            heads = None
        if not isinstance(heads, dict):
            raise ValueError(f"{target} is not a JSON object; move or delete it")
        for words in read_documents(path):
            if (key := document_key(words)) not in heads:
                heads[key] = spacy_parents(words)
        # Renaming is atomic, so an interruption cannot lose what the file already held.
        partial = target.with_suffix(".partial")
        partial.write_text(json.dumps(heads, separators=(",", ":")), encoding="utf-8")
        partial.replace(target)
        print(f"wrote {target}, which holds {len(heads):,} documents")


def ship_stories(stories: list[Path]) -> None:
    """Rebuild the shipped tags of the bundled stories."""
    texts = [collapse(read_text(story)) for story in stories]
    save_table("stories", {document_key(text.split()): spacy_words(text) for text in texts})


def ship_parents(files: list[Path]) -> None:
    """Rebuild the shipped dependency parents from RAMS- or WikiEvents-format files."""
    documents = {document_key(words): words for path in files for words in read_documents(path)}
    steps = {
        key: [parent - index for index, parent in enumerate(spacy_parents(words))]
        for key, words in documents.items()
    }
    save_table("parents", steps)


def ship_tagger(files: list[Path]) -> None:
    """Rebuild the lookup table from books (.txt) and RAMS- or WikiEvents-format news, and measure it."""
    books = [collapse(read_text(path))[:BOOK_CHARACTERS] for path in sorted(files) if path.suffix == ".txt"]
    if len(books) < 2:
        raise ValueError("one book is kept out to measure the table; give at least two .txt files")
    held_out = books[::HELD_OUT_EVERY]
    del books[::HELD_OUT_EVERY]
    news = [
        collapse(" ".join(words)) for path in files if path.suffix != ".txt" for words in read_documents(path)
    ]
    news = list(dict.fromkeys(news))[::2]  # RAMS's documents overlap, so half of them hold most of its words
    table = train([spacy_words(text) for text in books + news])
    save_table("tagger", table)
    print_agreement(held_out, table)


def print_agreement(books: list[str], table: Table) -> None:
    total = same_span = same_tag = 0
    for book in books:
        ours = {(start, end): tag for start, end, tag in tag_text(book, table)}
        for start, end, tag in spacy_tags(book):
            total += 1
            same_span += (start, end) in ours
            same_tag += ours.get((start, end)) == tag
    print(f"Of spaCy's {total:,} tokens in {len(books)} books kept out of the table,")
    print(f"{same_span / total:.2%} get the same span, and {same_tag / total:.2%} the same span and tag.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m pos_tags.precompute", description="Precompute with spaCy."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, kind in [
        ("conllu", write_conllu, "STORY"),
        ("heads", write_heads, "FILE"),
        ("ship-stories", ship_stories, "STORY"),
        ("ship-parents", ship_parents, "FILE"),
        ("ship-tagger", ship_tagger, "FILE"),
    ]:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.add_argument("paths", nargs="+", type=Path, metavar=kind)
        command.set_defaults(run=run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments.paths)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: {error.filename}: {error.strerror}; check the path and its permissions\n")


if __name__ == "__main__":
    main()
