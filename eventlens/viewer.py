"""One self-contained page that shows every head's attention, for either model; and bert.py's command."""

import argparse
import base64
import html
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eventlens import InputError, console, files
lazy from bert import Bert, Tokenizer
lazy from eventlens import hardware

MOST_TOKENS = 512
TOO_LONG = f"The text has {{:,}} tokens, and the limit is {MOST_TOKENS}. Shorten it."
DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(repr=False)
class View:
    html: str

    def _repr_html_(self) -> str:
        """For Jupyter. In a frame, the page's styles and script keep to themselves."""
        return f'<iframe srcdoc="{html.escape(self.html)}" style="width:100%;height:820px;border:0"></iframe>'


def view(tokens: Sequence[str], weights: ArrayLike, title: str = "Attention") -> View:
    """`weights` is [layer, head, query, key], each from 0 to 1."""
    array, n = np.asarray(weights), len(tokens)
    if n > MOST_TOKENS:
        raise InputError(TOO_LONG.format(n))
    if array.shape[2:] != (n, n) or not array.size or not 0 <= array.min() <= array.max() <= 1.01:
        raise InputError(f"Give weights from 0 to 1 as [layers, heads, {n}, {n}]. These are {array.shape}.")
    # A byte for each weight keeps the page small, and the square root keeps small weights apart.
    levels = [np.rint(255 * np.sqrt(layer.clip(0, 1))).astype(np.uint8).tobytes() for layer in array]
    packed = base64.b64encode(zlib.compress(b"".join(levels), 1)).decode()
    return View(files.render("attention.html", title=title, tokens=[*tokens], shape=array.shape, data=packed))


def command(args: argparse.Namespace, count: int, look: Callable[[], tuple[list[str], Any]]) -> None:
    """--attention for a text of `count` tokens. `look` loads the model and runs it."""
    if not args.attention.strip():
        raise InputError("The text is empty. Write it after --attention.")
    if count > MOST_TOKENS:
        raise InputError(TOO_LONG.format(count))
    page = (args.out or files.unused(Path("probes/attention"))) / "attention.html"
    files.writable(page.parent, page.name)
    tokens, weights = look()
    files.write_text(page, view(tokens, weights, f"Attention in {Path(args.model).name}").html)
    console.show({"tokens": tokens, "page": str(page)}, f"Open {page} in a browser.", args.json)


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser("Where does each head of BERT look?", '%(prog)s --attention "Ann woke up."')
    parser.add_argument("--attention", metavar="TEXT", help="write a page that shows it for this text")
    add = parser.add_common().add_argument
    add("--model", default=DEFAULT_MODEL, metavar="NAME", help="a hub name or folder (default: %(default)s)")
    add("--out", type=Path, metavar="DIR", help="where attention.html goes (default: under probes/)")
    return parser.dispatch(parser.parse_args(argv), {"attention": (attention, "", "model out")})


def attention(args: argparse.Namespace) -> None:
    tokenizer, text = Tokenizer.from_pretrained(args.model), args.attention
    count, on = len(tokenizer.backend.encode(text).ids), hardware.for_command(args.device, args.dtype)
    command(args, count, lambda: Bert.from_pretrained(args.model).to(*on).attention(tokenizer, text))
