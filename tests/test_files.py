import csv
import re
import textwrap
import unicodedata

import pytest
from conftest import STORY
from hypothesis import given, settings
from hypothesis import strategies as st

from eventlens import console, files, sentences
from eventlens.probe.cli import read_stories

LONG = f"“Déjà vu,” said Zoë — it cost twenty-two-and-a-half pounds, or £5. {STORY}"
SAVED = {
    "bom": LONG.encode("utf-8-sig"),
    "utf-16": LONG.encode("utf-16"),
    "cp1252": LONG.encode("cp1252"),
    "mac": LONG.encode("mac-roman"),
    "wrapped": textwrap.fill(LONG, 30).replace("\n", "\r\n").encode(),
    "blank-lines": ("\n\n" + LONG.replace(". ", ".\n\n\n") + "\n\n").encode(),
    "nbsp": LONG.replace(" ", "\xa0").encode(),
    "nfd": unicodedata.normalize("NFD", LONG).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_stories_as_people_save_them(tmp_path, how):
    (tmp_path / "un été.TXT").write_bytes(SAVED[how])
    assert [story.text for story in read_stories([tmp_path]).values()] == [LONG]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "file.txt"


@settings(max_examples=300)
@given(
    words=st.lists(st.sampled_from([*LONG.split(), "***", "…", "€9", "naïve", "<b>", "\x1b[0m"]), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_text_of_any_length_is_decoded_rightly(scratch, words, encoding):
    scratch.write_bytes(" ".join(words).encode(encoding))
    assert files.read_text(scratch) == " ".join(words)


@given(st.binary())
def test_any_bytes_give_text_or_a_clear_error(scratch, raw):
    scratch.write_bytes(raw)
    try:
        assert files.read_text(scratch).strip()
    except ValueError as error:
        assert str(error).startswith(f"{scratch} ")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (bytes(range(256)), "binary"),
        ("It’s a café".encode() + b" \x96 no.", "mixes"),
        (b"%PDF-1.7 text", "PDF"),
        (b"PK\x03\x04word/", "Word"),
        (b"\xd0\xcf\x11\xe0", "Word"),
        (b"{\\rtf1 Hello}", "RTF"),
    ],
)
def test_what_is_not_text_is_refused_by_every_task(scprg_py, llama_py, story, raw, message):
    story.write_bytes(raw)
    assert message in llama_py.refuses("--probe", story)
    assert message in llama_py.refuses("--segment", story)
    assert message in scprg_py.refuses("--checkpoint", "run", "--predict", story)
    assert message in scprg_py.refuses("--dataset", "sample", "--score", story)


def test_a_file_over_the_limit_is_refused_unread(llama_py, story, monkeypatch):
    with story.open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    monkeypatch.delattr("pathlib.Path.read_bytes")
    assert "limit of 16 MB" in llama_py.refuses("--segment", story)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(story):
    with pytest.raises(OSError), files.replacing(story) as scratch:
        scratch.write_text("half")
        raise OSError("No space left on device")
    assert story.read_text("utf-8") == STORY and list(story.parent.iterdir()) == [story]


@given(st.text())
def test_nothing_printed_can_drive_the_terminal(text):
    assert not re.search("[\x1b\x07\x08\r\x9b]", console.inert(text + "\x1b[2J\x9b"))


@pytest.mark.parametrize(
    "text",
    [
        "Dr. Li met Mrs. Roe on Jan. 5. | They left.",
        "“Stop!” she said. | “Why?” | Nobody knew… | 3 men ran.",
        "So did I. | Mary left St. Ives for Baker St. | The door shut.",
        "she met dr. li. | “why?” | he left.",
        "J. K. Lee joined the U.S. Army at 9 a.m. | He quit.",
    ],
)
def test_sentence_starts(text):
    words = text.replace("| ", "").split()
    starts = sentences.starts(words)
    assert " ".join("| " * (i in starts) + word for i, word in enumerate(words)) == text


def test_a_legacy_encoding_is_read_and_named(story, capsys):
    story.write_bytes(
        (text := "Guards stopped Łukasz Wałęsa near Gdańsk on his way to Poznań.").encode("iso8859-2")
    )
    assert files.read_text(story) == text and re.search("as (iso8859-2|cp1250)", capsys.readouterr().err)


def test_no_cell_of_a_table_is_a_formula(tmp_path):
    files.write_csv(tmp_path / "t.csv", [["=1+1", "+4", "-x", "@a", " =2", "a;=3", "Zoë", -1.5]])
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    [row] = csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    assert row == ["'=1+1", "'+4", "'-x", "'@a", "' =2", "a;=3", "Zoë", "-1.5"]


def marked(text):
    clean = sentences.Clean(text)
    return " ".join("| " * (i in clean.starts) + word for i, word in enumerate(clean.words))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (
            "Mill shut\n\nBy Jo Ash\nOwners shut the old mill today.",
            "Mill shut. | By Jo Ash. | Owners shut the old mill today.",
        ),
        (
            "In brief:\n- rain fell\n- Ed left\n\nAll is well.",
            "In brief: | rain fell. | Ed left. | All is well.",
        ),
        ("## Today\n1. Ed left\n2) Al came", "Today. | Ed left. | Al came."),
        ("• Ed left\n•Al came", "Ed left. | Al came."),
        (
            "Ed woke\nHe ate his toast over the sink\nThen he left",
            "Ed woke. | He ate his toast over the sink. | Then he left.",
        ),
        ("They in-\nvaded Cal-\nais with well-\nknown men.", "They invaded Calais with well-known men."),
        ("Both pre-\nand post-war.", "Both pre- and post-war."),
        ("They in\xad\nvaded the \ufb01eld o\ufb03ce.", "They invaded the field office."),
        ("A **big** _red_ `bus` hit [Ed](http://a.b/c) at 3 * 4_5.", "A big red bus hit Ed at 3 * 4_5."),
        ("Ed ran.[12] He fell.² It was 4 m² [sic].", "Ed ran. | He fell. | It was 4 m² [sic]."),
        ("Ed ran.He fell.I saw it.A dog came.", "Ed ran. | He fell. | I saw it. | A dog came."),
        (
            "I woke. then it rained. so I waited. it stopped.",
            "I woke. | then it rained. | so I waited. | it stopped.",
        ),
        (
            "Man held\n\nby Jo Ash\n\neBay sued him.\n\nHe left.",
            "Man held. | by Jo Ash. | eBay sued him. | He left.",
        ),
        (
            "We got up\nand made tea\nMy aunt rang\nand she came\nWe ate",
            "We got up and made tea. | My aunt rang and she came. | We ate.",
        ),
        ("The may-\nor went in-\nto town on\nMonday.", "The mayor went into town on Monday."),
        ("Cllr. Li left at 5 p.m. His wife stayed.", "Cllr. Li left at 5 p.m. | His wife stayed."),
        ("We saw Dr.\nLi there.", "We saw Dr. Li there."),
    ],
)
def test_text_as_people_paste_it(given, meant):
    assert marked(given) == marked(given.replace("\n", "\r\n")) == meant


@settings(max_examples=60)
@given(st.sampled_from(sorted(files.SAMPLES.glob("stories/*"))), st.integers(30, 120), st.booleans())
def test_hard_wrapping_ends_no_sentence(path, width, spaced):
    paragraphs = files.read_text(path).strip().split("\n\n")
    wrapped = "\n\n".join(textwrap.fill(each, width, break_on_hyphens=False) for each in paragraphs)
    assert marked(wrapped if spaced else wrapped.replace("\n\n", "\n")) == marked("\n\n".join(paragraphs))


@settings(max_examples=500)
@given(st.text("ab A1.-*_#•[]() \n\r\xad\u0301\ufb01:"))
def test_every_mended_word_knows_its_place(text):
    clean = sentences.Clean(text)
    assert clean.text == " ".join(clean.words) and len(clean.begin) == len(clean.end) == len(clean.text)
    assert list(clean.begin) == sorted(clean.begin) and all(0 <= at <= len(text) for at in clean.end)
    cuts = [clean.cut(word) for word in clean.starts]
    assert cuts == sorted(cuts) and all(0 < cut <= len(text) for cut in cuts)


@pytest.mark.parametrize(
    "text",
    [
        "他早上起床。他去上学。",
        "La policía detuvo a Ana Reyes en Dover.",
        "Полиция задержала двух человек.",
        "La police a arrêté deux hommes mardi soir après une attaque dans le centre de la ville.",
        "Die Polizei hat am Dienstag zwei Männer festgenommen, nachdem eine Bombe explodiert war.",
        "La policía detuvo a dos hombres el martes después de un ataque en el centro.",
    ],
)
def test_other_languages_are_named_as_the_cause(llama_py, scprg_py, story, stored, text):
    story.write_text(text, encoding="utf-8")
    assert "only English" in llama_py.refuses("--probe", story)
    assert "only English" in llama_py.refuses("--segment", story)
    assert "only English" in scprg_py.refuses("--checkpoint", stored / "run", "--predict", story)


def test_subtitles_are_named_and_rare_english_words_pass(llama_py, story):
    story.write_text("1\n00:00:01,000 --> 00:00:02,000\nEd ran.")
    assert "subtitles" in llama_py.refuses("--segment", story)
    assert sentences.check_readable("Doctors diagnosed idiopathic thrombocytopenic purpura.") is None
