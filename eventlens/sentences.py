"""Where sentences start. Line breaks end none, so a text splits alike however it is wrapped."""

import re
import unicodedata
from collections.abc import Sequence

OPENERS, CLOSERS = "\"'“‘«([", "\"'”’»)]*_"
TITLES = "Mr Mrs Ms Dr Prof Mt Ft Gen Lt Col Maj Capt Sgt Cpl Det Adm Gov Sen Rep Rev Pres Supt Insp vs"
BEFORE_NUMBER = "No Jan Feb Mar Apr Aug Sep Sept Oct Nov Dec"
# An initial, "U.S." or "p.m." ends a sentence only before a word that names seldom go on with.
INITIALS = re.compile(r"[A-HJ-Z]|(\w\.)+\w|St|Inc|Co|Corp|Ltd|Jr|Sr|etc")
STARTERS = re.compile(
    r"(The|An?|He|She|It|They|We|I|You|But|And|In|On|At|By|This|That|There|Then|When|After)\b(?!\.)"
)
# "passer-by" broken over two lines, but not "pre-" before "and", or speech cut off at a paragraph's end.
WRAPPED_HYPHEN = re.compile(r"(?<=\w)-[ \t\r]*\n[ \t]*(?=\w)(?!(and|or|to)\s)")


def collapse(text: str) -> str:
    """One line with single spaces: the same however the text was wrapped and its accents encoded."""
    return " ".join(WRAPPED_HYPHEN.sub("-", unicodedata.normalize("NFC", text)).split())


def starts(words: Sequence[str]) -> list[int]:
    """For the words of text.split(): the index of the first word of each sentence but the first."""
    if all(word == word.lower() for word in words):  # typed without capitals, so they are no evidence
        words = [word.title() for word in words]
    return [index for index in range(1, len(words)) if ends_sentence(words[index - 1], words[index])]


def ends_sentence(word: str, following: str) -> bool:
    word, following = word.rstrip(CLOSERS).lstrip(OPENERS), following.lstrip(OPENERS)
    if not word.endswith((".", "!", "?", "…")) or not following or following[0] in ".!?,;":
        return False
    stem = word.removesuffix(".")
    if following[0].islower():  # "Stop!" she said
        return False
    if stem in TITLES.split() or (stem in BEFORE_NUMBER.split() and following[0].isdigit()):
        return False
    return not INITIALS.fullmatch(stem) or bool(STARTERS.match(following))
