import textwrap
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventlens.extract import triggers
from eventlens.extract.text import Extractor, split

TEXT = "Police arrested Zoë Marsh in Dover on Monday. A day later, detectives arrested Tom Reed in Calais."


@pytest.fixture(scope="module")
def extractor(sample_run):
    return Extractor(sample_run)


def plain(events):
    def tidy(text):
        return " ".join(unicodedata.normalize("NFC", text).split())

    return [
        (e.type, tidy(e.trigger.text), [(a.role, tidy(a.text), a.score) for a in e.arguments]) for e in events
    ]


def test_events_are_found_in_plain_text(extractor):
    events = extractor(TEXT)
    assert [(e.type, e.trigger.start) for e in events] == [("Justice.Arrest", 7), ("Justice.Arrest", 70)]
    assert ("Detainee", "Tom Reed") in [(a.role, a.text) for a in events[1].arguments]
    assert extractor(TEXT, trigger="ARRESTED") == extractor(TEXT, "arrested", "justice.arrest") == events
    assert extractor(TEXT, event="Life.Die") == extractor("") == []
    assert [e.type for e in extractor(TEXT, "arrested", "Life.Die")] == ["Life.Die"] * 2


@pytest.mark.parametrize(
    "text",
    [
        textwrap.fill(TEXT, 20).replace("\n", "\r\n\r\n"),
        unicodedata.normalize("NFD", TEXT),
        "\ufeff  " + TEXT.replace(" ", "\xa0"),
        TEXT.replace("arrested", "ar\xadrested\u200b"),
    ],
    ids=["wrapped", "nfd", "nbsp", "invisible"],
)
def test_offsets_are_into_the_text_as_given(extractor, text):
    events = extractor(text)
    assert repr(plain(events)).replace("\\xad", "") == repr(plain(extractor(TEXT)))
    assert all(text[x.start : x.end] == x.text for e in events for x in [e.trigger, *e.arguments])


@given(st.text(), st.sampled_from(["rams", "wikievents"]))
def test_any_text_splits_in_order(text, format):
    reading = split(text, format)
    edges = [edge for span in reading.offsets for edge in span]
    assert edges == sorted(edges) and all(reading.document.words)
    assert all(any(a <= i < b for a, b in reading.offsets) for i, c in enumerate(text) if c.isalnum())


def test_words_are_split_as_in_the_training_data():
    text = "The U.S. didn't re-arm."
    assert " ".join(split(text, "rams").document.words) == "The U.S. did n't re - arm ."
    assert " ".join(split(text, "wikievents").document.words) == "The U . S . didn ' t re - arm ."


def test_events_far_into_a_long_text_and_beside_junk(extractor):
    text = f"{'The sky was grey. ' * 200}{'9x' * 5000} {'qzjx' * 9 + ' ':s}" + "zqxjkv" * 15 + f" {TEXT}"
    assert [e.trigger.start for e in extractor(text)][-1] == text.rindex("arrested")


def test_triggers_of_several_words():
    logits = 5 * np.eye(4, dtype=np.float32)[[0, 3, 1, 0, 1, 2, 2]]
    assert [found[:2] for found in triggers.decode(logits, 0)] == [((1, 3), 1), ((5, 6), 0), ((6, 7), 0)]


def test_mistakes_get_the_nearest_names(scprg_py, sample_run):
    args = ["--checkpoint", sample_run, "--text", TEXT]
    assert "nearest are: Justice.Arrest" in scprg_py.refuses(*args, "--event", "arrest")
    assert "Did you mean arrested" in scprg_py.refuses(*args, "--trigger", "arrest")


def test_a_folder_of_articles_and_its_page(scprg_py, sample_run, tmp_path):
    (tmp_path / "a.txt").write_text(f"<script>x</script> [SEP] {{{{ 6 * 7 }}}} {TEXT}", encoding="utf-16")
    (tmp_path / "b.txt").write_text("The sky was grey.")
    events = scprg_py("--checkpoint", sample_run, "--predict", tmp_path, "--out", "out")["events"]
    assert {Path(event["file"]).name for event in events} == {"a.txt"}
    assert set(events[0]["arguments"][0]) == {"role", "text", "start", "end", "score"}
    page = Path("out/events.html").read_text("utf-8")
    assert (
        "&lt;script&gt;x" in page and "<script" not in page and "{{ 6 * 7 }}" in page and "clue words" in page
    )
    printed = scprg_py.text("--checkpoint", sample_run, "--predict", tmp_path)
    assert "No events found" in printed and "Detainee" in printed


@pytest.mark.parametrize("format", ["rams", "wikievents"])
def test_text_as_it_is_copied_from_a_page(format):
    clean = split("A passer-by saw the attack. Police came.", format).document
    assert split("A passer-\r\nby saw the attack.\u200b Police came.", format).document == clean
    assert split("A passer-by saw the attack.Police came.", format).document == clean
    assert clean.sentence[-4:] == [0, 1, 1, 1]
