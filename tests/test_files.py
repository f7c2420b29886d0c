import re
import textwrap
import unicodedata

import pytest
from conftest import STORY
from hypothesis import given, settings
from hypothesis import strategies as st

from eventlens import console, files, sentences
from eventlens.probe.settings import read_stories

LONG = f"“Déjà vu,” said Zoë — it cost twenty-two-and-a-half pounds, or £5. {STORY}"
SAVED = {
    "bom": LONG.encode("utf-8-sig"),
    "utf-16": LONG.encode("utf-16"),
    "cp1252": LONG.encode("cp1252"),
    "wrapped": textwrap.fill(LONG, 30).replace("\n", "\r\n").encode(),
    "blank-lines": ("\n\n" + LONG.replace(". ", ".\n\n\n") + "\n\n").encode(),
    "nbsp": LONG.replace(" ", "\xa0").encode(),
    "nfd": unicodedata.normalize("NFD", LONG).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_stories_as_people_save_them(tmp_path, how):
    (tmp_path / "un été.TXT").write_bytes(SAVED[how])
    assert [story.text for story in read_stories([tmp_path])] == [LONG]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "file.txt"


@settings(max_examples=300)
@given(
    words=st.lists(st.sampled_from([*LONG.split(), "***", "…", "€9", "naïve", "<b>", "\x1b[0m"]), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_text_of_any_length_is_decoded_rightly(scratch, words, encoding):
    files.encoding_of.cache_clear()  # rewritten faster than the clock ticks
    scratch.write_bytes(" ".join(words).encode(encoding))
    assert files.read_text(scratch) == " ".join(words)


@given(st.binary())
def test_any_bytes_give_text_or_a_clear_error(scratch, raw):
    files.encoding_of.cache_clear()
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
