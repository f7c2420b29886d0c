"""Labels as people have them, and that what is labelled is learned."""

import json
import random
import re
from pathlib import Path

import pytest
from conftest import write_lines

from eventlens.extract import labels
from eventlens.extract.corpus import Corpus

NAMES = ["Ann", "Bob", "Carl", "Dora", "Emma", "Fred", "Gail", "Hugh", "Ivan", "Jill"]


def doccano(key, marked):
    """ "{Ann|Seller} {sold|*Sale} it": each role belongs to every trigger, which has a star."""
    text, entities = "", []
    for piece, label, rest in re.findall(r"\{([^|]+)\|([^}]+)\}|([^{]+)", marked):
        for name in label.split():
            span = {"start_offset": len(text), "end_offset": len(text) + len(piece)}
            entities.append({"id": len(entities), "label": name, **span})
        text += piece or rest
    triggers, others = ([e for e in entities if e["label"].startswith("*") == kind] for kind in (True, False))
    relations = [{"from_id": t["id"], "to_id": e["id"], "type": e["label"]} for t in triggers for e in others]
    return {"id": key, "text": text, "entities": entities, "relations": relations}


def oneie(key, words, kind="Quit", role="Person", **mention):
    """The first word is the argument of the second."""
    arguments = [{"entity_id": "m", "role": role}] if role else []
    event = {"event_type": kind, "trigger": {"start": 1, "end": 2}, "arguments": arguments}
    mentions = [{"id": "m", "start": 0, "end": 1} | mention]
    return {"doc_id": key, "tokens": words.split(), "entity_mentions": mentions, "event_mentions": [event]}


def quoted(document):
    return [
        (e.type, document.text(e.trigger), [(a.role, document.text(a.span)) for a in e.arguments])
        for e in document.events
    ]


def test_what_is_labelled_is_learned_by_default(scprg_py):
    choose, forms = random.Random(0), [
        "{A|Payer} {paid|*Pay} {N,500|Sum} at {N:30|Time}.",
        "{A|Killer} {murdered|*Attack *Die} {B|Victim}.",
        "Guards {held|*Hold} {A|Held}, {B|Held} and {C|Held}.",
        "{A|Boss} {fired|*Dismiss} {B|Worker}.",
        "A fired the kiln for B.",
        "{A|Killer} {opened fire|*Attack} on {B|Victim}.",
    ]  # fmt: skip
    records = []
    for key in range(72):
        names = dict(zip("ABCN", [*choose.sample(NAMES, 3), str(choose.randrange(1, 12))], strict=True))
        records.append(doccano(key, re.sub(r"\b[ABCN]\b", lambda m, n=names: n[m[0]], forms[key % 6])))
        if key % 6 == 5:  # a second trigger, inside the first
            end = records[-1]["entities"][1]["end_offset"]
            records[-1]["entities"].append(
                {"id": 9, "label": "*Shoot", "start_offset": end - 4, "end_offset": end}
            )
            records[-1]["relations"].append({"from_id": 9, "to_id": 0, "type": "Killer"})
    path = write_lines(Path("own/labels.jsonl"), records)
    Path("own/event_role_multiplicities.txt").write_text("*Hold Held 1")
    scprg_py("--dataset", path, "--out", "run")
    assert "a fifth of the documents are dev: 15" in scprg_py.err and "out of reach: 0 of" in scprg_py.err

    def found(text):
        events = scprg_py("--checkpoint", "run", "--text", text)["events"]
        return [(e["type"], e["trigger"]["text"], *(a["text"] for a in e["arguments"])) for e in events]

    assert found("Tom paid 7,500 at 4:30.") == [("*Pay", "paid", "Tom", "7,500", "4:30")]
    assert found("Tom murdered Sam.") == [(kind, "murdered", "Tom", "Sam") for kind in ("*Attack", "*Die")]
    assert found("Guards held Tom, Sam and Eve.") == [("*Hold", "held", "Tom", "Sam", "Eve")]
    assert found("Tom opened fire on Sam.") == [
        ("*Attack", "opened fire", "Tom", "Sam"),
        ("*Shoot", "fire", "Tom"),
    ]
    assert found("Tom fired Sam.") and not found("Tom fired the kiln for Sam.")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_brat_and_doccano_give_the_same_document(newline):
    record = doccano(
        "a", f"Sale{newline}{newline}{{Zoë |Seller}}{{sold|*Sale}} {{$3,000|Price}} of {{U.S|Goods}}. bonds."
    )
    [document] = labels.parse(json.dumps(record), "f")
    assert quoted(document) == [
        ("*Sale", "sold", [("Seller", "Zoë"), ("Price", "$ 3 , 000"), ("Goods", "U . S .")])
    ]
    spans = [(e["id"], e["start_offset"], e["end_offset"]) for e in record["entities"]]
    lines = [f"T{i}\tThing {a} {b}\t{record['text'][a:b]}" for i, a, b in spans]
    Path("a.txt").write_bytes(record["text"].encode())
    Path("a.ann").write_text(
        "\n".join([*lines, "E1\t*Sale:T1 Seller:T0 Price:T2 Goods:T3", "A1\tSure E1"]), "utf-8"
    )
    Path("b.txt").write_text("Nothing happened.")
    Path("b.ann").touch()
    first, second = labels.read_documents(Path("."))
    assert first == document and second.complete and not second.events
    Path("a.txt").write_bytes(b"Well, " + record["text"].encode())
    with pytest.raises(ValueError, match="(?s)a.ann: a span covers .* given as"):
        list(labels.read_documents(Path(".")))


def test_a_dev_split_is_made_by_document_and_always_alike():
    windows = [oneie(f"d{i // 3}", f"Al quit {i}") | {"wnd_id": f"w{i}"} for i in range(30)]
    corpus = Corpus(str(write_lines(Path("a.json"), windows)))
    dev, train = ({d.source for d in side} for side in (corpus.held_out["dev"].documents, corpus.train))
    assert (len(dev), len(train), dev & train) == (2, 8, set())
    assert {d.source for d in Corpus(str(write_lines(Path("b.json"), windows[::-1]))).train} == train


def test_geneva_trains_as_it_is_named(scprg_py, real_data, encoder):
    metrics = scprg_py("--dataset", real_data("geneva"), "--model", encoder, "--limit", 40, "--epochs", 1)
    assert 30 < metrics["train_events"] <= 40 and metrics["dev"]["span"]["gold"] and "test" in metrics


LONG = "Al quit" + " at last" * 30


@pytest.mark.parametrize(
    ("dev", "message"),
    [
        ([oneie("a", "Al quit"), oneie("x", "Cy quit")], "1 of the 2 dev documents are also in train"),
        ([oneie("x", "Al quit"), oneie("y", "Bo quit")], "2 of the 2 dev documents are also in train"),
        ([oneie("x", LONG), oneie("y", "Cy quit")], "1 of the 2 dev documents are also in train"),
        ([oneie("x", "Cy quit", role=None)], "Dev has no arguments"),
        (
            [oneie("x", "Cy quit"), oneie("y", "So quit", text="Cy")],
            'line 2: a span covers "So", but its text is given as "Cy"',
        ),
        ([{"doc_key": "a", "sentences": [], "events": []}], "DyGIE++"),
        ([{"data": {}, "annotations": []}], "Label Studio"),
        ([{"text": "Hi", "label": []}], "doccano export without relations"),
    ],
)
def test_what_would_make_the_scores_mean_nothing_is_an_error(scprg_py, dev, message):
    write_lines(Path("own/train.jsonl"), [oneie("a", "Al quit"), oneie("b", "Bo quit"), oneie("c", LONG)])
    write_lines(Path("own/dev.jsonl"), dev)
    assert message in scprg_py.refuses("--dataset", "own")


def test_what_lowers_the_score_is_said_and_still_counted(scprg_py, encoder):
    crossing = oneie("c", "St quit", end=2) | {"sentences": [[["St"], ""], [["quit"], ""]]}
    write_lines(Path("own/train.jsonl"), [oneie("a", "Al quit"), oneie("b", "Bo quit"), crossing])
    dev = [oneie("x", "Al quit"), oneie("y", "Cy wed", kind="Wed"), oneie("z", "Di quit", role="Boss")]
    write_lines(Path("own/dev.jsonl"), dev)
    metrics = scprg_py("--dataset", "own", "--model", encoder, "--epochs", 1)
    assert metrics["train_events"] == 2 and metrics["dev"]["span"]["gold"] == 3
    for said in (
        "misses: Boss of Quit, Wed.",
        "left out of training",
        "1 of 2, 50.0% (1 across a sentence break)",
    ):
        assert scprg_py.err.count(said) == 1


@pytest.mark.parametrize("turned", [1, 8])
def test_relations_drawn_backwards_are_refused(turned):
    records = [doccano(key, f"{{Al|Thing}} {{gave|*Type{key % 2}}} {{it|Thing}}") for key in range(8)]
    for relation in (relation for record in records[:turned] for relation in record["relations"]):
        relation["from_id"], relation["to_id"] = relation["to_id"], relation["from_id"]
    with pytest.raises(ValueError, match="from Thing seem to point at the triggers"):
        labels.parse(json.dumps(records), "f")


def test_triggers_may_share_an_argument_and_a_label_in_no_relation_is_named(capsys):
    records = [doccano(0, "{Al|Thing} was {held|*Hold} and {tried|*Try}."), doccano(1, "A {blast|Blast}.")]
    assert [len(d.events) for d in labels.parse(json.dumps(records), "f")] == [2, 0]
    assert "in no relation, left out: Blast." in capsys.readouterr().err


def test_brats_numbered_roles():
    Path("a.txt").write_text("Al met Bo, Cy")
    spans = "T1\tX 0 2\tAl\nT2\tMeet 3 6\tmet\nT3\tX 7 9\tBo\nT4\tX 11 13\tCy\n"
    Path("a.ann").write_text(spans + "E1\tMeet:T2 Arg0:T1 Guest:T3 Guest2:T4")
    assert [a.role for a in labels.from_brat(Path("a.txt")).events[0].arguments] == ["Arg0", "Guest", "Guest"]


def test_splits_by_other_names_and_a_lone_file():
    for name in (
        "a/train.jsonl",
        "a/train_old.jsonl",
        "a/dev_set.jsonl",
        "a/test.oneie.json",
        "b/admin.jsonl",
    ):
        write_lines(Path(name), [oneie(f"{name}{i}", LONG) for i in range(5)])
    assert [Corpus("a").file(split).name for split in ("train", "dev", "test")] == [
        "train.jsonl",
        "dev_set.jsonl",
        "test.oneie.json",
    ]
    assert len(Corpus("b").train) == 4
