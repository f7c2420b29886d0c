import csv
import textwrap
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    assert events[1].sentence == TEXT[46:] and 0.5 < events[1].score <= 1
    given = extractor(TEXT, trigger="ARRESTED"), extractor(TEXT, "arrested", "justice.arrest")
    assert plain(given[0]) == plain(given[1]) == plain(events)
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


@given(
    st.text(st.characters(exclude_characters="[¹²³⁰⁴⁵⁶⁷⁸⁹\n\r)", exclude_categories=["Cs"])),
    st.sampled_from(["rams", "wikievents"]),
)
def test_any_text_splits_in_order(text, format):
    reading = split(text, format)
    assert reading.offsets == sorted(reading.offsets) and all(reading.document.words)
    assert all(any(a <= i < b for a, b in reading.offsets) for i, c in enumerate(text) if c.isalpha())


def test_words_are_split_as_in_the_training_data():
    text = "The U.S. didn't re-arm."
    assert " ".join(split(text, "rams").document.words) == "The U.S. did n't re - arm ."
    assert " ".join(split(text, "wikievents").document.words) == "The U . S . didn ' t re - arm ."


def test_events_far_into_a_long_text_and_beside_junk(extractor):
    text = f"{'The sky was grey. ' * 200}{'9x' * 5000} {'qzjx' * 9 + ' ':s}" + "zqxjkv" * 15 + f" {TEXT}"
    assert [e.trigger.start for e in extractor(text)][-1] == text.rindex("arrested")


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
    rows = list(csv.DictReader(Path("out/events.csv").read_text("utf-8-sig").splitlines()))
    assert [row["argument"] for row in rows] == [a["text"] for e in events for a in e["arguments"]]
    assert page.index("<table") < page.index("<h2") and "Zoë" in rows[0]["sentence"]
    printed = scprg_py.text("--checkpoint", sample_run, "--predict", tmp_path)
    assert "No events found" in printed and "Detainee" in printed


@pytest.mark.parametrize("format", ["rams", "wikievents"])
def test_text_as_it_is_copied_from_a_page(format):
    clean = split("A passer-by saw the attack. Police came.", format).document
    assert split("A passer-\r\nby saw the attack.\u200b Police came.", format).document == clean
    assert split("A passer-by saw the attack.Police came.", format).document == clean
    assert split("“Al’s”", format).document == split('"Al\'s"', format).document
    assert clean.sentence[-4:] == [0, 1, 1, 1]


def test_a_byline_is_no_argument(extractor):
    [event] = extractor("By Ida Voll\n\nPolice arrested Alan Roe in Dover.")
    assert [a.text for a in event.arguments] == ["Police", "Alan Roe", "Dover"]


def test_names_and_numbers_are_quoted_whole():
    reading = split("The U.N. paid O'Neil 3,000.50 today.", "wikievents")
    quotes = [reading.quote((i, i + 1)).text for i in range(len(reading.offsets))]
    assert list(dict.fromkeys(quotes)) == ["The", "U.N.", "paid", "O'Neil", "3,000.50", "today", "."]


@pytest.mark.parametrize("name", ["predictions.jsonl", "events.csv", "events.html"])
def test_out_replaces_no_file(scprg_py, sample_run, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"already holds {name}" in scprg_py.refuses(
        "--checkpoint", sample_run, "--text", TEXT, "--out", "."
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
