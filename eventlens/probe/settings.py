"""What a probe is given: the stories, the study's two prompts, and the settings."""

import json
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from eventlens import files, sentences

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRENGTH = 0.5  # the least for a boundary, in standard deviations; docs/results.md says how it was chosen
CONDITIONS = {"seg": "segmentation", "noseg": "control"}  # the study's folder names, and ours

# Section 2.3 of the study, word for word.
PROMPTS = {
    "segmentation": {
        "system": "You are a person listening to a continuous story, "
        "which can be divided into distinct events.",
        "user": "An event is an ongoing coherent situation. The following story needs to be copied and "
        "segmented into events. Copy the following story word-for-word and start a new line whenever one "
        "event ends and another begins.\n\nThis is the story: {story}\n\n"
        "This is a word-for-word copy of the same story that is segmented into events:",
    },
    "control": {
        "system": "You are a person listening to a continuous story.",
        "user": "Copy the following story word-for-word.\n\nThis is the story: {story}\n\n"
        "This is a word-for-word copy of the same story:",
    },
}


@dataclass(frozen=True)
class Settings:
    model: str = DEFAULT_MODEL
    reply: str = "replay"  # or "generate"
    align: str = "offsets"  # or "ids"
    measure: str = "received"  # or "output"
    temperature: float = 0.0
    seed: int = 0
    strength: float = STRENGTH
    prompts: dict[str, dict[str, str]] = field(default_factory=lambda: PROMPTS)


@dataclass(frozen=True)
class Story:
    name: str
    text: str
    conllu: str | None = None  # tags to use in place of ours


def read_stories(paths: list[Path]) -> list[Story]:
    stories: dict[str, Story] = {}
    for path in files.text_files(paths or [files.SAMPLES / "stories"]):
        # Departure: the study keeps paragraph breaks, which give its events away.
        text, conllu = sentences.collapse(files.read_text(path)), path.with_suffix(".conllu")
        story = Story(path.stem, text, files.read_text(conllu) if conllu.is_file() else None)
        if story.name.casefold() in stories:
            raise ValueError(f"Two stories are called {story.name}. Rename one: results are saved by name.")
        if twin := next((other for other in stories.values() if other.text == text), None):
            raise ValueError(f"{path} is the same story as {twin.name}. Leave one out: it would count twice.")
        stories[story.name.casefold()] = story
    return list(stories.values())


def read_prompts(path: Path) -> dict[str, dict[str, str]]:
    shape = 'Write {"segmentation": {"system": "...", "user": "... {story} ..."}, "control": {...}}.'
    text = files.read_text(path)
    try:
        given = json.loads(text)
        prompts = {
            name: {"system": given[name].get("system", ""), "user": given[name]["user"]} for name in PROMPTS
        }
        prompts = {
            name: {k: unicodedata.normalize("NFC", v) for k, v in p.items()} for name, p in prompts.items()
        }
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: broken JSON ({error.msg}). {shape}") from None
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} does not hold the two prompts. {shape}") from None
    if any(prompt["user"].count("{story}") != 1 for prompt in prompts.values()):
        raise ValueError(f"{path}: each user prompt must hold {{story}} exactly once.")
    return prompts
