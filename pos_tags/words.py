"""Split English into words by spaCy's method.

Cut the text at whitespace. Peel punctuation off both ends of each chunk until none is left or the rest is a
special case ("Mr.", "don't"). Unless what remains is a URL, cut it at inner punctuation ("well-known").

The patterns are matched in place, between two offsets: slicing after every peel would take quadratic time.
"""

import re
import unicodedata
from itertools import pairwise

type Span = tuple[int, int]
type Tagged = tuple[int, int, str]

# The patterns see a simplified text, in which one character stands for each of these Unicode categories.
STAND_INS = {"Lu": "Z", "Ll": "z", "Lo": "z", "Sc": "$", "So": "©"}

QUOTES = "'\"“”‘`´‚„«»"
PUNCTUATION = QUOTES + r"…,:;!?¿¡()\[\]{}<>_#*&·。？！，、；："
UNITS = "km|m|cm|mm|nm|ha|yd|in|ft|kg|g|mg|t|lb|oz|km/h|mph|[kmgt]b|[KMGT]B?"
PREFIX = re.compile(rf"\.\.+|(?:US|C|A)?\$|\+(?!\d)|[{PUNCTUATION}§%=—–©]")
SUFFIX = re.compile(
    rf"""(?: \.\.+ | '[sS] | [{PUNCTUATION}—–©]
           | (?<=\d) (?:[+$%]|{UNITS})
           | (?<=[a-z\d%+\-{PUNCTUATION}]) \. | (?<=[A-Z©][A-Z]) \.  # but "J." and "U.S." keep their stop
         )$""",
    re.VERBOSE,
)
LONGEST_SUFFIX = 4  # except for a row of dots
INFIX = re.compile(
    rf"""\.\.+ | […©]
       | (?<=\d) [-+*^] (?=[\d-])
       | (?<=[a-z,{QUOTES}]) \. (?=[A-Z,{QUOTES}])
       | (?<=[A-Za-z]) , (?=[A-Za-z])
       | (?<=[A-Za-z\d]) (?:---?|——|[-–—~:<>=/]) (?=[A-Za-z])""",
    re.VERBOSE,
)
URL = re.compile(r"(?:\w+://)?(?:[^@]+@)?(?:[A-Za-z\d][\w-]*\.)+[a-z]{2,}(?::\d+)?(?:[/?#].*)?")

ABBREVIATIONS = (
    "Mr|Mrs|Ms|Messrs|Dr|Prof|Rev|St|Mt|Jr|Adm|Gen|Gov|Rep|Sen|Bros|[Cc]o|Corp|Inc|Ltd|"
    "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|"
    "Ala|Ariz|Ark|Calif|Colo|Conn|Del|Fla|Ga|Ill|Ind|Kan|Ky|La|Mass|Md|Mich|Minn|Miss|Mo|Mont|Neb|Nev|"
    r"Okla|Ore|Pa|Tenn|Va|Wash|Wis|[a-z]|[ap]\.m|[Ee]\.g|[Ii]\.e|vs|Ph\.D"
)
MODALS = "could|might|must|should|would"
VERBS = f"{MODALS}|ai|are|ca|dare|did|do|does|had|has|have|is|may|need|ought|sha|was|were|wo"
PRONOUNS = "i|you|he|she|it|we|they|who|what|when|where|why|how|there|that|this|these|those"
# Each group of a special case is one word.
SPECIAL_CASES = [
    rf"((?:{ABBREVIATIONS})\.|and/or|w/o|C\+\+|''|[:;]-?[()DP])",
    r"([‘'][sS]|'(?:d|ll|re|em|bout|[Cc]ause))",
    r"(?i:((?:do|go|hav|lov|noth|nuth|someth)in'|ol'))",
    rf"(?i:({VERBS}))(n'?t)('ve)?",
    rf"(?i:({PRONOUNS}))('d|'ll|'m|'re|'ve)('ve)?",
    rf"(?i:({MODALS}))('ve)",
    r"([Cc]an)(not)|([Gg]on)(na)|([Gg]ot)(ta)|(y')(all)",
    r"(1[0-2]|[1-9])([ap]m|[ap]\.m\.)",
]
SPECIAL = re.compile("|".join(SPECIAL_CASES))


def split(text: str) -> list[Span]:
    """(start, end) of each word and punctuation mark, in character offsets with `end` exclusive."""
    # Leaving combining accents out of the simplified text keeps each with the character before it.
    offsets = [index for index in range(len(text)) if not _is_attached(text, index)]
    simple = "".join(_simplify(text[index]) for index in offsets)
    offsets.append(len(text))
    spans: list[Span] = []
    for chunk in re.finditer(r"\S+", simple):
        cuts = sorted(_cuts(chunk.group()))
        spans += pairwise(offsets[chunk.start() + cut] for cut in cuts)
    return spans


def _is_attached(text: str, index: int) -> bool:
    return unicodedata.category(text[index]).startswith("M") and index > 0 and not text[index - 1].isspace()


def _simplify(character: str) -> str:
    base = unicodedata.normalize("NFD", character)[0].replace("’", "'")
    return base if base.isascii() else STAND_INS.get(unicodedata.category(base), base)


def _cuts(chunk: str) -> set[int]:
    """The offsets at which the words of a chunk begin and end."""
    start, end = 0, len(chunk)
    cuts = {start, end}
    while start < end and not SPECIAL.fullmatch(chunk, start, end):
        prefix = PREFIX.match(chunk, start, end)
        inner_start = prefix.end() if prefix else start
        inner_end = _suffix_start(chunk, inner_start, end)
        if (inner_start, inner_end) == (start, end):
            break
        if SPECIAL.fullmatch(chunk, inner_start, end):  # (Mr.
            start = inner_start
        elif SPECIAL.fullmatch(chunk, start, inner_end):  # 'em,
            end = inner_end
        else:
            start, end = inner_start, inner_end
        cuts |= {start, end}

    if special := SPECIAL.fullmatch(chunk, start, end):
        cuts |= {special.end(group) for group, word in enumerate(special.groups(), start=1) if word}
    elif not URL.fullmatch(chunk, start, end):
        cuts |= {cut for infix in INFIX.finditer(chunk, start, end) for cut in infix.span()}
    return cuts


def _suffix_start(chunk: str, start: int, end: int) -> int:
    """Where the last suffix of chunk[start:end] begins; `end` if there is none."""
    suffix = SUFFIX.search(chunk, max(start, end - LONGEST_SUFFIX), end)
    if suffix is None:
        return end
    cut = suffix.start()
    while cut > start and chunk[cut - 1] == chunk[cut] == ".":  # take the whole row of dots
        cut -= 1
    return cut
