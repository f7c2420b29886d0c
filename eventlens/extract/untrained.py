"""The model that training starts from: a pretrained encoder or an earlier run, fitted to a data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import bert
import scprg
from data import Document, Ontology
from eventlens.extract import store, triggers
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
    earlier = None
    if store.is_run(Path(recipe.model)):
        earlier = store.load(Path(recipe.model), torch.device("cpu"), torch.float32)
        pretrained, tokenizer = earlier.scprg.encoder, earlier.vocabulary.tokenizer
        words = pretrained.words.weight.detach()[: earlier.vocabulary.trigger_marker]  # less its markers
    else:
        pretrained = bert.Bert.from_pretrained(recipe.model)
        tokenizer = bert.Tokenizer.from_pretrained(recipe.model)
        words = pretrained.words.weight.detach()
    layout = choose_layout(recipe, documents, tokenizer)
    roles = len({role.casefold() for roles in ontology.values() for role in roles})
    size = len(words) + 1 + len(ontology) + roles
    vocabulary = Vocabulary(tokenizer, ontology, layout, size)

    torch.manual_seed(recipe.seed)
    markers = torch.randn(size - len(words), words.size(1)) * words.std()
    for marker, name in vocabulary.names.items():  # a marker starts near its own name
        markers[marker - len(words)] = markers[marker - len(words)] / 2 + words[name].mean(0)
    config = replace(
        pretrained.config, vocabulary=size, dropout=0.1, attention_dropout=recipe.attention_dropout
    )
    with torch.device("meta"):
        encoder = bert.Bert(config)
    weights = pretrained.state_dict() | {"words.weight": torch.cat([words, markers])}
    encoder.load_state_dict(weights, assign=True)
    stcp, rlig = "stcp" not in recipe.without, "rlig" not in recipe.without
    head = scprg.Config(roles, layout.longest_span, stcp, rlig, recipe.pooling, offsets=not recipe.paper)
    model = Model(encoder, head, vocabulary, recipe.paper)
    if earlier:
        inherit(model, earlier)
    return model


def named_rows(vocabulary: Vocabulary) -> dict[str, dict[str, int]]:
    """The modules whose rows depend on the data set, and what each such row stands for."""
    markers = {f"type {kind.casefold()}": row for kind, row in vocabulary.type_marker.items()}
    markers |= {f"role {role}": row for role, row in vocabulary.role_marker.items()}
    roles = {f"role {role}": row for role, row in vocabulary.role_index.items()}
    types = {f"type {kind}": row for row, kind in enumerate(vocabulary.types, triggers.FIRST_TYPE)}
    return {
        "scprg.encoder.words": {"trigger": vocabulary.trigger_marker} | markers,
        "scprg.length": {f"{row + 1} tokens": row for row in range(vocabulary.layout.longest_span)},
        "scprg.classifier": {"none": 0} | roles,
        "triggers.linear": {"none": triggers.NONE, "inside": triggers.INSIDE} | types,
    }


def inherit(model: Model, earlier: Model) -> None:
    """Copy each weight of an earlier run that fits. Types and roles are matched by name, not by place."""
    ours, theirs = model.state_dict(), earlier.state_dict()
    here, there = named_rows(model.vocabulary), named_rows(earlier.vocabulary)
    for name in ours.keys() & theirs.keys():
        module = name.rpartition(".")[0]
        if module in here:
            for label in here[module].keys() & there[module].keys():
                ours[name][here[module][label]] = theirs[name][there[module][label]]
        elif ours[name].shape == theirs[name].shape:
            ours[name].copy_(theirs[name])
