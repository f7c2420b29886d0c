"""Where sentences start, in text as people paste it. Both commands read their text through Clean."""

import re
import statistics
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise

import pos_tags
from eventlens import Unreadable

OPENERS, CLOSERS, STOPS = "\"'“‘«([", "\"'”’»)]*_", (".", "!", "?", "…")
TITLES = "Mr Mrs Ms Dr Prof Mt Ft Gen Lt Col Maj Capt Sgt Cpl Det Adm Gov Sen Rep Rev Pres Supt Insp vs v"
TITLES += " Cllr Fr Brig Pvt Hon Messrs MR MRS MS DR"
BEFORE_NUMBER = "No Jan Feb Mar Apr Aug Sep Sept Oct Nov Dec"
# An initial, "U.S." or "p.m." ends a sentence only before a word that names seldom go on with.
INITIALS = re.compile(r"[A-HJ-Z]|(\w\.)+\w|St|Inc|Co|Corp|Ltd|Jr|Sr|etc")
STARTERS = (
    "The A An He She It They We I You But And In On At By This That There Then When After His Her Their"
)
UNFINISHED = "the a an of and or in on at to by for from with"  # a line that ends so runs on
FOREIGN = "le la les des un une el los una del de en der das und hat ein il di che não het een"
MARKER = re.compile(r"((#{1,6}|[-*+–]|\d{1,2}[.)])[ \t]|[•◦▪‣●])[ \t]*(?=\S)")  # of a heading or a list item
# What stands in the text -> what it means, in order. A hyphen at a line's end has its own method below.
REPAIRS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\r\n?|[\x0b\x0c\x85\u2028\u2029]": "\n",
    r"\u00ad([ \t]*\n\s*)?|\x1b\[[\d;]*m": "",  # soft hyphens, and a terminal's colours
    r"[\u200b-\u200f\u2060\ufeff]": " ",
    r"[\ufb00-\ufb06]": lambda match: unicodedata.normalize("NFKC", match[0]),  # ligatures
    r".[\u0300-\u036f]+": lambda match: unicodedata.normalize("NFC", match[0]),  # accents
    r"\[(\^?\d{1,3}([-–,] ?\d{1,3})*|citation needed)\]|(?<=[.,;!?”\"])[¹²³⁰⁴-⁹]+": "",  # footnote marks
    r"!?\[(?=[^][]*\]\([^\s()]+\))|\]\([^\s()]+\)": "",  # Markdown's links
    r"(?m)^[ \t]*([-=*_][ \t]*){3,}$|^(> ?)+": "",  # its rules and quotations
    r"(?<![\w*`])[*_`]{1,3}(?=[^\s*_`])|(?<=[^\s*_`])[*_`]{1,3}(?![\w*`])": "",  # its emphasis
    r"((?<=[a-z]{2}[.!?])|(?<=[a-z][.!?][”\"]))(?=“?([A-Z][a-z]|[AI][\s'’]))": " ",  # a lost space
}


class Clean:
    """A text on one line, as if well typed, that knows where each of its characters came from."""

    def __init__(self, given: str) -> None:
        self.given = self.text = given
        self.begin, self.end = array("i", range(len(given))), array("i", range(1, len(given) + 1))
        for pattern, meaning in REPAIRS.items():
            self.replace(pattern, meaning)
        self.replace(r"(?<=\w)-[ \t]*\n\s*(?=\w)", self.hyphen)
        after_blank = self.end_lines()
        self.replace(r"^\s+|(?<!\s)\s+$", "")
        self.replace(r"\s{2,}|[^\S ]", " ")
        self.words, self.word_at = self.text.split(), [w.start() for w in re.finditer(r"\S+", self.text)]
        lines = {word: after_blank.get(self.begin[at]) for word, at in enumerate(self.word_at) if word}
        opening = {word for word in lines if lines[word] is not None}
        self.starts = sorted({*starts(self.words), *opening})  # indices into `words`, as are the paragraphs
        self.paragraphs = {word for word in opening if lines[word]} or opening

    def source(self, start: int, end: int) -> tuple[int, int]:
        """Where the characters from `start` up to `end` are in the text as given."""
        return self.begin[start], self.end[end - 1]

    def cut(self, word: int) -> int:
        """Where a later word is in the text as given, with any bullet or mark that opens it."""
        end, first = self.end[self.word_at[word] - 2], self.begin[self.word_at[word]]
        return end + space.end() if (space := re.search(r"\s+", self.given[end:first])) else first

    def replace(self, pattern: str, meaning: str | Callable[[re.Match[str]], str]) -> None:
        matches = re.finditer(pattern, self.text)
        self.edit([(*match.span(), meaning(match) if callable(meaning) else meaning) for match in matches])

    def edit(self, changes: list[tuple[int, int, str]]) -> None:
        pieces, begin, end, at = [], array("i"), array("i"), 0
        for a, b, new in changes:
            pieces += [self.text[at:a], new]
            begin += self.begin[at:a] + array("i", [self.begin[a] if b > a else self.end[a - 1]] * len(new))
            end += self.end[at:a] + array("i", [self.end[b - 1]] * len(new))
            at = b
        self.text = "".join(pieces) + self.text[at:]
        self.begin, self.end = begin + self.begin[at:], end + self.end[at:]

    def hyphen(self, match: re.Match[str]) -> str:
        """At a line's end, "ar-" and "rested" lose their hyphen; "passer-" and "by" keep it."""
        left = re.findall(r"\w+", self.text[max(0, match.start() - 40) : match.start()])[-1]
        right = re.findall(r"\w+", self.text[match.end() : match.end() + 40])[0]
        known = pos_tags.load_table("tagger")["usual"]  # about 20,000 words, in lower case
        if (left + right).lower() in known:
            return ""
        cut_off = match[0].count("\n") > 1 and right.istitle()  # speech, at a paragraph's end
        if cut_off or re.compile(r"(and|or|to)\s").match(self.text, match.end()):  # "pre- and post-war"
            return match[0]
        two_words = right in known and (left.lower() in known or len(left) > 4 and len(right) == 2)
        return "" if left.isalpha() and right.islower() and not two_words else "-"

    def end_lines(self) -> dict[int, bool]:
        """Give headlines, list items and utterances a full stop, and take their markers off.

        Returns where each line that starts a sentence is in the text as given -> is a blank line before it?
        """
        lines = list(re.finditer(r"\S(?:.*\S)?", self.text))
        breaks = [(a, b, self.text.count("\n", a.end(), b.start()) > 1) for a, b in pairwise(lines)]
        single, double = ([(a[0], b[0]) for a, b, blank in breaks if blank == kind] for kind in (False, True))
        prose = 20 * len(re.findall("[.!?]", self.text)) > len(lines)  # a transcript has next to no stops
        width = (wrap_width(single) or page_width(single), wrap_width(double)) if prose else (0, 0)
        ended, found = [], {}
        for line, after, blank in breaks:
            # A line was wrapped if it is of the usual length, so that the next word would not have fitted.
            wrapped = 0.9 * width[blank] - len(after[0].split()[0]) <= len(line[0]) < 1.3 * width[blank]
            listed = MARKER.match(after[0]) and (not wrapped or MARKER.match(line[0]) or is_stopped(line[0]))
            if listed or line[0].startswith("#") or not (wrapped or runs_on(line[0], after[0])):
                ended.append(line)
                found[after.start()] = blank
        ended += lines[-1:] if ended else []
        changes = [(line.end(), line.end(), ".") for line in ended if not is_stopped(line[0], ":;,")]
        text_at = {at: marker.end() if (marker := MARKER.match(self.text, at)) else at for at in found}
        text_at |= {m.start(): m.end() for line in lines[:1] if (m := MARKER.match(self.text, line.start()))}
        result = {self.begin[text_at[at]]: blank for at, blank in found.items()}
        self.edit(sorted(changes + [(at, start, "") for at, start in text_at.items()]))
        return result


def is_stopped(line: str, others: str = ":") -> bool:
    return line.rstrip(CLOSERS).endswith((*STOPS, *others))


def runs_on(line: str, following: str) -> bool:
    last = line.split()[-1]
    lower = following.lstrip(OPENERS)[:1].islower() and not re.match(r"by [A-Z][^.]{,50}$|.[A-Z]", following)
    return lower or last.endswith(",") or last in UNFINISHED.split() or last.rstrip(".") in TITLES.split()


def wrap_width(breaks: list[tuple[str, str]]) -> float:
    """The usual length of a text's hard-wrapped lines, or 0 if it has none."""
    unstopped = [(line, after) for line, after in breaks if not is_stopped(line) and not MARKER.match(after)]
    wrapped = [len(line) for line, after in unstopped if runs_on(line, after)]
    return statistics.median(wrapped) if wrapped and 3 * len(wrapped) >= len(unstopped) else 0


def page_width(breaks: list[tuple[str, str]]) -> int:
    """A short text may happen to break only before names. Its longest line still has a page's width."""
    longest, last = max((len(line) for line, _ in breaks), default=0), breaks[-1][1] if breaks else ""
    return longest if max(55, len(last)) < longest <= 100 and len(breaks) < 4 and is_stopped(last) else 0


def check_readable(text: str, name: str = "The text") -> None:
    """Refuse subtitles, and text that is mostly in another script or has few English words but for names."""
    words = re.findall(r"[^\W\d_]+", text[:20_000])
    common, letters = [word for word in words if word.islower() and len(word) > 2], "".join(words)
    unknown = sum(word not in pos_tags.load_table("tagger")["usual"] for word in common) > 0.6 * len(common)
    enough = len(common) >= 10 or any(word.lower() in FOREIGN.split() for word in words)
    if (unknown and enough) or sum(letter > "\u036f" for letter in letters) > len(letters) / 2:
        raise Unreadable(f"{name} does not seem to be English, and only English is read. Translate it first.")
    if re.search(r"\d:\d\d[.,]\d+ --> ", text[:20_000]):
        raise Unreadable(f"{name} holds subtitles. Save their words alone, without the numbers and times.")


def collapse(text: str) -> str:
    """One line with single spaces, and every word as it was: what a CoNLL-U file must spell."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def starts(words: Sequence[str]) -> list[int]:
    """For the words of text.split(): the index of the first word of each sentence but the first."""
    after_stops = [b for a, b in pairwise(words) if re.search(r"[a-z]{4}\.$", a) and b != "I"]
    lower = sum(word[0].islower() for word in after_stops)
    if lower > max(1, len(after_stops) / 2) or all(word == word.lower() for word in words):
        words = [word.title() for word in words]  # typed without capitals, so they are no evidence
    return [index for index in range(1, len(words)) if ends_sentence(words[index - 1], words[index])]


def ends_sentence(word: str, following: str) -> bool:
    word, following = word.rstrip(CLOSERS).lstrip(OPENERS), following.lstrip(OPENERS)
    if not word.endswith(STOPS) or not following or following[0] in ".!?,;":
        return False
    stem = word.removesuffix(".")
    if following[0].islower():  # "Stop!" she said
        return False
    if stem in TITLES.split() or (stem in BEFORE_NUMBER.split() and following[0].isdigit()):
        return False
    return not INITIALS.fullmatch(stem) or re.split(r"[^\w.]", following)[0] in STARTERS.split()
