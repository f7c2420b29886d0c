"""The model that training starts from: a pretrained encoder, fitted to a data set, under new heads."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

import bert
import scprg
from data import Document, Ontology
from eventlens.extract.batches import Layout, Vocabulary
from eventlens.extract.model import Model
from eventlens.extract.recipe import MAX_CONTEXT, Recipe


def choose_layout(recipe: Recipe, documents: Sequence[Document], tokenizer: bert.Tokenizer) -> Layout:
    """Read far enough, and allow spans long enough, for nearly all the arguments of the training data."""
    items = [(d, e.trigger, a.span) for d in documents for e in d.events for a in e.arguments]
    if not items:
        raise ValueError("The training events have no arguments to learn from. See docs/data.md.")
    reach = [max(trigger[0] - span[0], span[1] - trigger[1]) for _, trigger, span in items]
    tokens = [sum(len(tokenizer.pieces(word)) for word in d.words[slice(*span)]) for d, _, span in items]
    kind = documents[0].format
    marks = (",", "!", "?", ":") + ((".",) if kind == "rams" else ())  # WikiEvents splits "U.S." at its stops
    return Layout(
        format=kind,
        context=recipe.context or int(np.clip(np.quantile(reach, 0.97, method="higher"), 40, MAX_CONTEXT)),
        longest_span=8 if recipe.paper else int(np.clip(np.quantile(tokens, 0.95, method="higher"), 8, 32)),
        excluded=() if "ase" in recipe.without else marks,
        role_tokens="rlig" not in recipe.without,
    )


def build(recipe: Recipe, documents: Sequence[Document], ontology: Ontology) -> Model:
    """The word table gains a row for each marker."""
    pretrained = bert.Bert.from_pretrained(recipe.model)
    tokenizer = bert.Tokenizer.from_pretrained(recipe.model)
    layout = choose_layout(recipe, documents, tokenizer)
    roles = len({role.casefold() for roles in ontology.values() for role in roles})
    size = pretrained.config.vocabulary + 1 + len(ontology) + roles
    vocabulary = Vocabulary(tokenizer, ontology, layout, size)

    torch.manual_seed(recipe.seed)
    weights = pretrained.state_dict()
    words = weights["words.weight"]
    markers = torch.randn(size - len(words), words.size(1)) * words.std()
    for marker, name in vocabulary.names.items():  # a marker starts near its own name
        markers[marker - len(words)] = markers[marker - len(words)] / 2 + words[name].mean(0)
    config = replace(
        pretrained.config, vocabulary=size, dropout=0.1, attention_dropout=recipe.attention_dropout
    )
    with torch.device("meta"):
        encoder = bert.Bert(config)
    encoder.load_state_dict(weights | {"words.weight": torch.cat([words, markers])}, assign=True)
    stcp, rlig = "stcp" not in recipe.without, "rlig" not in recipe.without
    head = scprg.Config(roles, layout.longest_span, stcp, rlig, recipe.pooling, offsets=not recipe.paper)
    return Model(encoder, head, vocabulary, recipe.paper)
