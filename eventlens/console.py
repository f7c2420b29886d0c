"""What both commands share at the terminal: common options, safe printing, and mistakes as exit status 2."""

import argparse
import io
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, usage: str, description: str, examples: str) -> None:
        super().__init__(
            usage=usage,
            description=description,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_common(self) -> argparse._ArgumentGroup:
        group = self.add_argument_group("any task")
        group.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: a CUDA GPU if there is one)")
        group.add_argument("--dtype", choices=["float32", "bfloat16"], help="(default: the faster one here)")
        group.add_argument("--json", action="store_true", help="print one JSON object")
        return group

    def error(self, message: str) -> NoReturn:
        note(f"error: {message}. See --help.")
        raise SystemExit(2)

    def refuse_unused(self, args: argparse.Namespace, task: str, used: str) -> None:
        """An option that the task would ignore is a mistake, not something to pass over."""
        for name, value in vars(args).items():
            if value != self.get_default(name) and name not in [*used.split(), "device", "dtype", "json"]:
                self.error(f"--{name.replace('_', '-')} does not go with {task}")


def number(kind: type, least: float, most: float = 2**31) -> Callable[[str], Any]:
    """An argparse type for a number in a range."""

    def parse(text: str) -> Any:
        value = kind(text)
        if math.isnan(value) or not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return value

    parse.__name__ = kind.__name__
    return parse


def inert(text: str) -> str:
    """Show control characters, so that no text of a user or a model can drive the terminal."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: ascii(c[0])[1:-1], text
    )


def note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def show(result: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result, allow_nan=False) if as_json else inert(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns of text: the first flush left, the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def run(task: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> int:
    """Run a command's task and give its exit status. Bad input is a ValueError or an OSError throughout."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # not every console is UTF-8
    try:
        task(args)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (ValueError, OSError) as error:
        note(f"error: {error}")
        return 2
    except (MemoryError, RuntimeError) as error:  # torch raises the second
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        note("error: out of memory. Try a smaller --model, --dtype bfloat16, or another --device.")
        return 2
    except KeyboardInterrupt:
        note("\nStopped. Run the same command to go on from whatever was saved.")
        return 130
    return 0
