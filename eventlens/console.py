"""What the commands share at the terminal: common options, safe printing, and mistakes as exit status 2."""

import argparse
import io
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

type Task = Callable[[argparse.Namespace], None]


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str, examples: str) -> None:
        layout, usage = argparse.RawDescriptionHelpFormatter, "%(prog)s OPTIONS, which --help lists"
        super().__init__(usage=usage, description=description, epilog=examples, formatter_class=layout)

    def add_common(self) -> argparse._ArgumentGroup:
        group = self.add_argument_group("any task")
        group.add_argument("--device", help="cpu, cuda, cuda:1, mps, ... (default: a CUDA GPU if one works)")
        group.add_argument("--dtype", choices=["float32", "bfloat16"], help="(default: the faster one here)")
        group.add_argument("--json", action="store_true", help="print one JSON object")
        return group

    def dispatch(self, args: argparse.Namespace, tasks: Mapping[str, tuple[Task, str, str]]) -> int:
        """tasks: the option that names a task -> the task, the option that it needs, and those it reads."""
        name = next((name for name in tasks if getattr(args, name) is not None), None)
        if name is None:
            self.error(f"say what to do: {' or '.join(f'--{name}' for name in tasks)}")
        task, needed, read = tasks[name]
        if needed and getattr(args, needed) is None:
            self.error(f"--{name} needs --{needed}")
        used = f"{name} {needed} {read} device dtype json".split()
        for option, value in vars(args).items():
            if value != self.get_default(option) and option not in used:  # it would be ignored
                self.error(f"--{option.replace('_', '-')} does not go with --{name} and the options given")
            if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
                self.error(f"--{option} is not valid text in this terminal's encoding")
        return run(task, args)


def number(kind: type, least: float, most: float = 2**31) -> Callable[[str], Any]:
    """An argparse type for a number in a range."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return value

    parse.__name__ = kind.__name__
    return parse


def inert(text: str) -> str:
    """Show control characters, so that no text of a user or a model can drive the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def show(result: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result, allow_nan=False) if as_json else inert(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns of text: the first flush left, the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def run(task: Task, args: argparse.Namespace) -> int:
    """Run a task and give its exit status. A bug, ours or in a student's edit, keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # not every console is UTF-8
    try:
        task(args)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except KeyboardInterrupt:
        note("\nStopped. Run the same command to go on from whatever was saved.")
        return 130
    except Exception as error:
        if isinstance(error, OSError) or any(kind.__name__ == "InputError" for kind in type(error).__mro__):
            note(f"error: {error}")
        elif isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            note("error: out of memory. Try a smaller --model, --dtype bfloat16, or another --device.")
        else:
            raise
        return 2
    return 0
