"""The application around the lesson: `extract` for scprg.py, `probe` for llama.py, and what both need."""


class InputError(ValueError):
    """The user's to mend, and no bug. The files that stand alone each have a class of this name."""


class Unreadable(InputError):
    """A text is not English prose, or lacks the trigger. Among several, it is left out."""
