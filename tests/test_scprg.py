"""The equations written as the paper prints them, one span at a time, against scprg.py."""

import math
import os
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scprg
from data import Argument, Document, Event, infer_ontology

CPU = torch.device("cpu")
WORDS = ["Zoë", "Okonkwo", "gunned", "down", "two", "smugglers", ",", "it", "seems", ".", "Both", "died", "."]
ATTACK = Event(
    "a", "Attack", (2, 4), (Argument((0, 2), "Agent"), Argument((4, 6), "Victim"), Argument((4, 6), "Goal"))
)
DEATH = Event("b", "Life.Die", (5, 6), (Argument((4, 5), "Victim"),))
DOCUMENTS = [
    Document("a", "rams", WORDS, [0] * 10 + [1] * 3, [ATTACK]),
    Document("b", "rams", WORDS[6:], [0] * 4 + [1] * 3, [DEATH]),
]


def build(encoder, documents=DOCUMENTS, **changes):
    model = scprg.build(
        scprg.Recipe(str(encoder), 1, 2, 0, 0, **changes), documents, infer_ontology(documents)
    ).eval()
    examples = [model.vocabulary.example(d, d.events[0]) for d in documents]
    batch = model.vocabulary.batch(examples, CPU)
    return model, examples, batch, scprg.gold(examples, [d.events[0] for d in documents], batch)


def literal(head, vocabulary, e):
    """Eq. 1-9 for one unpadded event: each span's logits, and each word's two boundary logits."""
    config = head.config
    out = head.encoder(torch.tensor([e.ids]), attention_layers=[-1])
    H, A = out.hidden[0], out.attention[0][0]  # Eq. 1
    words = [k for a, b in zip(e.starts, e.ends, strict=True) for k in range(a, b + 1)]
    roles, t = e.role_at, e.trigger

    def p(tokens, keys):  # Eq. 2-4
        span = sum(A[h, m, keys] for h in range(len(A)) for m in tokens) / (len(A) * len(tokens))
        both = span * A[:, t, keys].mean(0)
        return both.softmax(0) if config.pooling == "softmax" else both / both.sum()

    def boundary(token, w, w_fuse):  # Eq. 6
        keys = words * config.stcp + roles * config.rlig
        z = [p([token], keys) @ w(H)[keys]] if keys else []
        return torch.tanh(w_fuse(torch.cat([w(H)[token], *z])))

    logits, labels = [], [0, *(vocabulary.role_index[role.casefold()] for role in e.roles)]
    for i, j in zip(e.starts[e.first], e.ends[e.last], strict=True):
        tokens = [k for k in words if i <= k <= j]
        parts = [H[tokens].mean(0)]
        parts += [p(tokens, words) @ H[words]] if config.stcp else []  # Eq. 3
        parts += [p(tokens, roles) @ H[roles]] if config.rlig else []  # Eq. 4
        s = torch.tanh(head.w1(torch.cat(parts)))  # Eq. 5
        start, end = boundary(i, head.w_start, head.w2), boundary(j, head.w_end, head.w3)
        s = head.w_s(torch.cat([start, s, end]))
        length = head.length.weight[min(j - i, config.longest_span - 1)]
        features = torch.cat([s, H[t], (H[t] - s).abs(), H[t] * s, H[1], length])  # Eq. 8
        x = head.ffn(features)
        if config.offsets:
            away = int(min(range(i, j + 1), key=lambda k: abs(k - t)) - t)
            x = x + head.offset.weight[8 + int(math.copysign(min(8, away.bit_length()), away))] / 2
        x = torch.nn.functional.gelu(x)
        logits.append(head.classifier(x)[labels])  # Eq. 9
        if config.matching:
            asks = x @ head.query / 4 + (start + end) / math.sqrt(len(start))
            logits[-1] = logits[-1] + torch.stack([asks @ H[marker] for marker in roles])
    # Eq. 7 takes H^start and H^end, before Eq. 6 pools them.
    starts = torch.cat([head.w4(head.w_start(H)[i]) for i in e.starts])
    ends = torch.cat([head.w5(head.w_end(H)[j]) for j in e.ends])
    return torch.stack(logits), starts, ends


def literal_loss(e, event, logits, starts, ends, focal):
    spans = list(zip(e.first, e.last + 1, strict=True))
    gold = {(a.span, e.roles.index(a.role) + 1) for a in event.arguments}
    total = 0
    for side, edge in enumerate((starts, ends)):  # Eq. 7
        for word, P in enumerate(edge.sigmoid()):
            total -= 0.1 * torch.log(P if any(span[side] - side == word for span, _ in gold) else 1 - P)
    if focal:  # Eq. 10
        for span, P in zip(spans, logits.softmax(1), strict=True):
            y = min((role for where, role in gold if where == span), default=0)
            total -= (10 if y else 1) * (1 - P[y]) ** 2 * P[y].log()
    else:
        for role, sign in product(range(1, logits.size(1)), (1, -1)):
            side = [
                row for span, row in zip(spans, logits, strict=True) if ((span, role) in gold) == (sign < 0)
            ]
            total += torch.log(torch.ones(()) + sum(torch.exp(sign * (row[role] - row[0])) for row in side))
    return total


@pytest.mark.parametrize(
    ("changes", "focal"),
    [
        ({"paper": True}, True),
        ({}, False),
        ({"pooling": "softmax"}, True),
        ({"without": ("stcp",)}, True),
        ({"without": ("rlig",)}, False),
        ({"matching": True}, False),
        ({"matching": True, "without": ("stcp", "rlig")}, False),
        ({"without": ("stcp", "rlig", "ase")}, True),
    ],
    ids=str,
)
def test_the_fast_head_equals_the_equations_in_values_and_gradients(encoder, changes, focal):
    model, examples, batch, gold = build(encoder, **changes)
    head = model.scprg
    if head.config.matching:
        torch.nn.init.normal_(head.query, std=0.05)  # it starts at zero, where a mistake would not show
    out, expected = head(batch), 0
    for b, (e, document) in enumerate(zip(examples, DOCUMENTS, strict=True)):
        logits, starts, ends = literal(head, model.vocabulary, e)
        torch.testing.assert_close(
            out.logits[b, : len(logits), : logits.size(1)], logits, atol=1e-5, rtol=1e-5
        )
        expected += literal_loss(e, document.events[0], logits, starts, ends, focal) / 2  # Eq. 11
    loss = scprg.loss(out, batch, gold, focal)
    torch.testing.assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(x, list(head.parameters())) for x in (loss, expected))
    for got, wanted in zip(ours, theirs, strict=True):
        assert wanted.abs().max() > 0
        assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()


def test_the_sequence_is_the_papers(encoder):
    def spelt(**changes):
        model, examples, _, _ = build(encoder, **changes)
        return " ".join(model.vocabulary.tokenizer.backend.id_to_token(i) or "#" for i in examples[1].ids)

    text = "[CLS] # life die # [SEP] , it seems . both # died # . [SEP]"
    assert spelt() == spelt(without=("rlig",), matching=True) == f"{text} # victim # [SEP]"
    assert spelt(without=("rlig",)) == text


def test_long_input_is_the_mean_of_overlapping_windows(encoder):
    event = Event("c", "Attack", (2, 3), (Argument((298, 299), "Agent"),))
    long = Document("c", "rams", ["one", "two", "six"] * 100, [0] * 300, [event])
    model, examples, batch, gold = build(encoder, [long, DOCUMENTS[1]])
    assert gold.roles[0].sum() == 1  # the far argument is a candidate
    calls = []
    model.scprg.encoder.register_forward_hook(lambda _, args, out: calls.append((args[0][0], out)))
    hidden, attention = model.scprg.encode(batch)
    windows, ids = calls[:-1], batch.ids[0]
    assert len(windows) == 4 and all(len(window) == 128 for window, _ in windows)
    assert all(window[:5].equal(ids[:5]) and window[-5:].equal(ids[-5:]) for window, _ in windows)
    torch.testing.assert_close(hidden[0, 1], torch.stack([out.hidden[0, 1] for _, out in windows]).mean(0))
    torch.testing.assert_close(hidden[0, -6], windows[-1][1].hidden[0, -6])
    torch.testing.assert_close(attention.sum(-1), batch.mask.float())
    out, alone = model.scprg(batch), model.read(examples[1:]).logits[0]
    torch.testing.assert_close(out.logits[1, : len(alone)], alone)
    scprg.loss(out, batch, gold, focal=False).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.scprg.parameters())


@given(st.lists(st.tuples(st.integers(1, 10), st.booleans(), st.booleans()), min_size=1, max_size=20))
def test_candidates(words):
    pieces, opens, excluded = map(np.array, zip(*words, strict=True))
    expected = [
        (i, j)
        for i in range(len(words))
        for j in range(i, len(words))
        if (i == j or sum(pieces[i : j + 1]) <= 8)
        and not any(opens[i + 1 : j + 1])
        and not any(excluded[i : j + 1])
    ]
    assert list(zip(*scprg.candidates(pieces, opens.cumsum(), excluded, 8), strict=True)) == expected


def test_decoding(encoder):
    model, (example, _), _, _ = build(encoder)
    example = replace(
        example, first=np.array([0, 0, 3, 5]), last=np.array([0, 1, 3, 5]), roles=["Agent", "Goal"]
    )
    margins = np.array([[2, 1], [3, 4], [1, -1], [-math.e, 0.5]], dtype=np.float32)

    def decoded():
        return [(*a.span, a.role[0]) for a in model.decode(example, margins)]

    assert decoded() == [(0, 2, "A"), (0, 2, "G"), (3, 4, "A"), (5, 6, "G")]
    model.paper = True
    assert decoded() == [(0, 1, "A"), (0, 2, "G"), (3, 4, "A"), (5, 6, "G")]


def test_the_paper_preset_has_a_full_width_classifier_with_dropout(encoder):
    model, _, batch, _ = build(encoder, paper=True)
    head, hidden, spans = model.scprg, torch.randn(*batch.ids.shape, 32), torch.randn(*batch.first.shape, 32)
    assert head.ffn.out_features == 32 and head.config.dropout == head.encoder.config.attention_dropout == 0.1
    inputs = batch, hidden, spans, hidden, hidden
    assert head.classify(*inputs).equal(head.classify(*inputs))
    assert not head.train().classify(*inputs).equal(head.classify(*inputs))


def test_training_prints_nothing_and_leaves_the_process_as_it_was(encoder, capsys):
    before = torch.get_rng_state(), dict(os.environ)
    model = scprg.train(DOCUMENTS, model=str(encoder), epochs=80, head_rate=1e-2)
    assert torch.get_rng_state().equal(before[0]) and dict(os.environ) == before[1]
    assert capsys.readouterr() == ("", "") and not os.listdir()
    for found, event in zip(model.predict(DOCUMENTS), [ATTACK, DEATH], strict=True):
        assert {(a.span, a.role) for a in found.arguments} == {(a.span, a.role) for a in event.arguments}


@given(st.lists(st.integers(1, 600), max_size=40))
def test_groups_hold_every_input_once_with_little_padding(sizes):
    groups = list(scprg.by_length(dict(enumerate(sizes)), 480))
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    for lengths in ([sizes[index] for index in group] for group in groups):
        padded = len(lengths) * max(lengths)
        assert (padded <= 480 or len(lengths) == 1) and padded - sum(lengths) <= 20
    assert list(scprg.by_length({0: 100, 1: 50, 2: 95, 3: 99}, 480)) == [[1], [2, 3, 0]]


def test_a_batch_in_parts_has_the_gradient_of_the_whole(encoder, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)
    recipe, weights = scprg.Recipe(str(encoder), 1, 2, 1.0, 1.0), []
    for tokens in (1, 10_000):
        monkeypatch.setattr(scprg.Model, "batch_tokens", tokens)
        model = scprg.build(recipe, DOCUMENTS, infer_ontology(DOCUMENTS))
        groups = [{"params": model.scprg.encoder.parameters()}, {"params": model.scprg.ffn.parameters()}]
        assert next(scprg.steps(model, torch.optim.SGD(groups), recipe, DOCUMENTS)) > 0
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("events", "options", "model", "expected"),  # epochs, rate and dropout
    [
        (2999, {}, "MiniLM-L6", (5, 2e-4, 0.1)),
        (3241, {}, "MiniLM-L12", (3, 2e-4, 0.1)),  # WikiEvents
        (3241, {"epochs": 2}, "MiniLM-L12", (2, 1.5e-4, 0)),
        (4877, {}, "MiniLM-L12", (2, 1.5e-4, 0)),  # RAMS
        (4877, {"epochs": 3}, "MiniLM-L12", (3, 2e-4, 0.1)),
        (50_000, {"dropout": 0.2}, "MiniLM-L12", (2, 1.5e-4, 0.2)),
        (4877, {"model": "own"}, "own", (3, 2e-4, 0.1)),
        (4877, {"preset": "base"}, "roberta-base", (3, 5e-5, 0.1)),
        (4877, {"preset": "paper"}, "bert-base", (50, 3e-5, 0.1)),
    ],
)
def test_quick_goes_deeper_on_large_data_unless_given_an_encoder(events, options, model, expected):
    recipe = scprg.choose_recipe(DOCUMENTS[:1] * events, **{"preset": "quick"} | options)
    assert model in recipe.model and (recipe.epochs, recipe.rate, recipe.dropout) == expected


@pytest.mark.parametrize(
    ("events", "preset", "changes", "expected"),
    [
        (2999, "quick", {}, False),
        (2999, "quick", {"matching": True}, True),
        (3000, "quick", {}, True),
        (3000, "base", {"without": ("stcp", "rlig")}, True),  # an ablation takes only the paper's parts
        (3000, "paper", {}, False),
    ],
)
def test_large_data_gets_matching(events, preset, changes, expected):
    assert scprg.choose_recipe(DOCUMENTS[:1] * events, preset, **changes).matching == expected


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_only_the_recipes_dropout_makes_training_passes_differ(encoder, dropout):
    model, _, batch, _ = build(encoder, dropout=dropout)
    first, second = (model.scprg.train()(batch).logits for _ in range(2))
    assert first.equal(second) == (dropout == 0)
