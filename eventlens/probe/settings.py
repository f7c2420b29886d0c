"""What the study is given: its two prompts, twelve other pairs of wordings, and the settings."""

from dataclasses import dataclass, field

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEGMENT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # it agrees better with readers
STRENGTH = 0.5  # the least for a boundary, in standard deviations; docs/results.md says how it was chosen
CONDITIONS = ("segmentation", "control")
type Pair = dict[str, dict[str, str]]  # condition -> "user", and "system" if it has one

# Section 2.3 of the study, word for word.
PROMPTS: Pair = {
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

# Ours, model-written. Any change of wording moves attention a little, alike in every story. So each story
# gets a pair of its own, a line from each list, and a test across stories is also one across wordings.
SEGMENTING = [
    "Copy this story exactly, and begin a new line each time a new event starts.",
    "Below is a tale. Write it out again, breaking the line wherever one episode gives way to the next.",
    "Retype the text with each of its events on a separate line.",
    "Your job is to split a narrative into events. Keep all its words and put a line break between events.",
    "Where does one scene end and another begin? Repeat the passage with a new line at those places.",
    "Please reproduce what follows, divided into its separate happenings, one to a line.",
    "Read the account, notice when the situation changes, and transcribe it with a break at every change.",
    "I need this narrative cut into events. Give it back unchanged, one event per line.",
    "Mark the event boundaries by line breaks as you copy.",
    "A story is a chain of events. Type the next one verbatim and end the line when an event ends.",
    "Segment the piece below into meaningful units of action, keeping its words, each on its own line.",
    "Write out the same words, moving to a fresh line whenever something new starts to happen.",
]
NEUTRAL = [
    "Here is a piece of prose, which I want you to write out in full.",
    "Make a faithful duplicate of the passage. It is for our records, so take care over the spelling.",
    "Type up the following for me, just as the author wrote it.",
    "You help in a library. One of the pages is worn, and we need a clean copy of its text.",
    "Can you repeat a story without any mistakes? Try it with this one, and add no remarks.",
    "Kindly transcribe the material underneath, leaving all names and numbers as they are.",
    "A friend has lost her copy of this tale and asked for another, so set down the same words again.",
    "This is a typing exercise. Work at a steady pace and reproduce the whole text accurately.",
    "Give me back the narrative below, with nothing left out.",
    "Accuracy matters more than speed. Read the next few sentences and then say them again verbatim.",
    "Our printer needs a second version of the manuscript, identical to the first, so please write one.",
    "Echo the account that follows from its first word to its last, in the original English.",
]
WORDINGS: list[Pair] = [
    {"segmentation": {"user": a + "\n\n{story}"}, "control": {"user": b + "\n\n{story}"}}
    for a, b in zip(SEGMENTING, NEUTRAL, strict=True)
]


@dataclass(frozen=True)
class Settings:
    model: str = DEFAULT_MODEL
    reply: str = "replay"  # or "generate"
    align: str = "offsets"  # or "ids"
    measure: str = "received"  # or "output"
    temperature: float = 0.0
    seed: int = 0
    strength: float = STRENGTH
    prompts: Pair | None = field(default_factory=lambda: PROMPTS)  # the pair that every story gets
    wordings: list[Pair] = field(default_factory=lambda: WORDINGS)  # and those that are dealt out


@dataclass(frozen=True)
class Story:
    name: str
    text: str  # on one line. Departure: the study keeps paragraph breaks, which give its events away
    starts: list[int]  # the first word of each sentence but the first
    conllu: str | None = None  # tags to use in place of ours
