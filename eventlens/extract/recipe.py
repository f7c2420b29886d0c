"""The presets: everything that decides what a training run does."""

from dataclasses import dataclass

MAX_CONTEXT = 1000  # words on each side of a trigger


@dataclass(frozen=True)
class Recipe:
    model: str
    epochs: int
    batch: int
    rate: float  # the learning rate of the encoder
    head_rate: float  # and of everything else
    warmup: float = 0.1  # the share of the steps over which the rates rise; then they fall to zero
    attention_dropout: float = 0.0  # the other dropout is 0.1; these masks are the costliest to draw
    context: int | None = None  # words read on each side of a trigger; None takes it from the training data
    paper: bool = False  # Eq. 10, one label for each span, and no trigger head
    pooling: str = "sum"
    without: tuple[str, ...] = ()
    seed: int = 0


BERT_BASE = "google-bert/bert-base-uncased"
PRESETS = {
    "quick": Recipe("sentence-transformers/all-MiniLM-L6-v2", epochs=3, batch=16, rate=2e-4, head_rate=1e-3),
    "base": Recipe("FacebookAI/roberta-base", epochs=3, batch=16, rate=5e-5, head_rate=5e-4),
    "large": Recipe("FacebookAI/roberta-large", epochs=6, batch=16, rate=2e-5, head_rate=2e-4),
    "paper": Recipe(
        BERT_BASE,
        epochs=50,
        batch=8,
        rate=3e-5,
        head_rate=1e-4,
        warmup=0.2,
        attention_dropout=0.1,
        context=300,
        paper=True,
    ),
}
PAPER_ON_WIKIEVENTS = {"epochs": 100, "warmup": 0.05}
