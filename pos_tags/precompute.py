"""Run spaCy ahead of time, so that nothing else needs it: python -m pos_tags.precompute --help"""

if __name__ == "__main__":  # as in scprg.py and llama.py, the command line is in eventlens/
    from eventlens.precompute import main

    raise SystemExit(main())

from collections.abc import Callable
from functools import cache
from typing import Any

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
            "This needs spaCy and its English model. Install them with: "
            "pip install spacy click && python -m spacy download en_core_web_sm"
        ) from error
    return lambda given: nlp(given if isinstance(given, str) else spacy.tokens.Doc(nlp.vocab, words=given))


def spacy_tags(text: str) -> list[Tagged]:
    return [(token.idx, token.idx + len(token), universal_tag(token)) for token in load_spacy()(text)]


def spacy_words(text: str) -> list[tuple[str, str]]:
    return [(text[start:end], tag) for start, end, tag in spacy_tags(text)]


def spacy_parents(words: list[str]) -> list[int]:
    """The whole document is parsed at once, and spaCy finds its sentences: published Head F1 is scored so."""
    return [token.head.i for token in load_spacy()([word or " " for word in words])]


def universal_tag(token: Any) -> str:
    return str(token.pos_) if token.pos_ in TAGS else "X"  # spaCy also has SPACE


def to_conllu(text: str) -> str:
    lines = []
    for number, sentence in enumerate(load_spacy()(text).sents, start=1):
        lines += [f"# sent_id = {number}", f"# text = {sentence.text}"]
        for index, token in enumerate(sentence, start=1):
            parent = 0 if token.head.i == token.i else token.head.i - sentence.start + 1
            spacing = "_" if token.whitespace_ else "SpaceAfter=No"
            columns = [index, token.text, "_", universal_tag(token), token.tag_, "_"]
            lines.append("\t".join(map(str, [*columns, parent, token.dep_.lower(), "_", spacing])))
        lines.append("")
    return "\n".join(lines) + "\n"


# The shipped tables. spaCy takes a line break for a token, so texts come with single spaces only.


def ship_stories(texts: list[str]) -> None:
    save_table("stories", {document_key(text.split()): spacy_words(text) for text in texts})


def ship_parents(documents: list[list[str]]) -> None:
    steps = {
        document_key(words): [parent - index for index, parent in enumerate(spacy_parents(words))]
        for words in documents
    }
    save_table("parents", steps)


def ship_tagger(books: list[str], news: list[str]) -> str:
    """Train the lookup table, and say how well it does on the books kept out of it."""
    if len(books) < 2:
        raise ValueError("One book is kept out to measure the table. Give at least two .txt files.")
    books = [book[:BOOK_CHARACTERS] for book in books]
    held_out = books[::HELD_OUT_EVERY]
    del books[::HELD_OUT_EVERY]
    news = list(dict.fromkeys(news))[::2]  # RAMS's documents overlap, so half of them hold most of its words
    table = train([spacy_words(text) for text in books + news])
    save_table("tagger", table)
    return agreement(held_out, table)


def agreement(books: list[str], table: Table) -> str:
    total = same_span = same_tag = 0
    for book in books:
        ours = {(start, end): tag for start, end, tag in tag_text(book, table)}
        for start, end, tag in spacy_tags(book):
            total += 1
            same_span += (start, end) in ours
            same_tag += ours.get((start, end)) == tag
    return (
        f"Of spaCy's {total:,} tokens in {len(books)} books kept out of the table, {same_span / total:.2%} "
        f"get the same span, and {same_tag / total:.2%} the same span and tag."
    )
