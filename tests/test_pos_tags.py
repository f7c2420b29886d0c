"""pos_tags against spaCy: its recorded output everywhere, and spaCy itself where it is installed."""

import gzip
import json
import subprocess
import sys
import textwrap
import unicodedata
from collections import Counter

import pytest
from conftest import ROOT, rams_record, read_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import pos_tags
from eventlens import precompute
from eventlens.precompute import main, words_in
from pos_tags import perceptron

SAMPLES = ROOT / "eventlens" / "samples"
STORIES = sorted((SAMPLES / "stories").glob("*.txt"))


def nfd(text):
    return unicodedata.normalize("NFD", text)


def show(text, tagged):
    return " ".join(f"{text[start:end]}/{tag}" for start, end, tag in tagged)


# Splitting

SPACY_SPLITS = [
    ("\"I can't,\" said Mr. O'Neil.", "\" I ca n't , \" said Mr. O'Neil ."),
    ("“We’re well-known,” she said—twice.", "“ We ’re well - known , ” she said — twice ."),
    ("The dogs’ bowl, John's 10km... (at 5pm)", "The dogs ’ bowl , John 's 10 km ... ( at 5 pm )"),
    ("He left--for the U.S. with $3.50!", "He left -- for the U.S. with $ 3.50 !"),
    ("See https://example.com/a-b?x=1, e.g. now.", "See https://example.com/a-b?x=1 , e.g. now ."),
    ("1,000.5 or 3-4%; cannot and/or gonna", "1,000.5 or 3 - 4 % ; can not and/or gon na"),
    ("Get 'em, _goin'_ I'd've thought......", "Get 'em , _ goin' _ I 'd 've thought ......"),
    ("Zoë's café-bar.Élan naïve.", "Zoë 's café - bar . Élan naïve ."),
]


@pytest.mark.parametrize(("text", "expected"), SPACY_SPLITS)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_split_equals_spacy(text, expected, form):
    text, expected = unicodedata.normalize(form, text), unicodedata.normalize(form, expected)
    assert [text[start:end] for start, end in pos_tags.split(text)] == expected.split()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text() | st.text("aSn't’.,-—(\"$5 \n\u0301\u00a0"))
def test_words_cover_any_text_except_its_whitespace(text):
    tagged = pos_tags.tag(text)
    assert [(start, end) for start, end, _ in tagged] == pos_tags.split(text)
    covered = [index for start, end, _ in tagged for index in range(start, end)]
    assert covered == [index for index, character in enumerate(text) if not character.isspace()]
    assert all(start < end and tag in pos_tags.TAGS for start, end, tag in tagged)


@pytest.mark.parametrize("unit", ["a", "!", "(", ".", "a.", "a-", "'s", "\u0301\u0323"])
def test_split_covers_a_word_as_long_as_a_book(unit):
    text = "x" + unit * 50_000
    assert "".join(text[start:end] for start, end in pos_tags.split(text)) == text


# Precomputed tags and the lookup table


@pytest.mark.parametrize("path", STORIES, ids=lambda path: path.stem)
def test_a_bundled_story_has_spacys_tags_however_it_is_wrapped(path):
    text = path.read_text(encoding="utf-8")
    tagged, source = pos_tags.tag_with_source(text)
    assert source == "precomputed spaCy tags", "rerun: python -m pos_tags.precompute ship-stories"
    wrapped = nfd("\t" + "\r\n".join(textwrap.wrap(text, 30, break_on_hyphens=False)))
    assert show(wrapped, pos_tags.tag(wrapped)) == nfd(show(text, tagged))


def test_the_table_agrees_with_spacy_on_the_bundled_stories_which_it_never_saw():
    same = total = 0
    for path in STORIES:
        text = path.read_text(encoding="utf-8")
        tagged, source = pos_tags.tag_with_source(text + " The end.")
        assert source == "lookup table"
        same += len(set(tagged) & set(pos_tags.tag(text)))
        total += len(pos_tags.tag(text))
    assert same / total > 0.97


@pytest.mark.parametrize(
    "expected",
    [
        "They/PRON will/AUX watch/VERB the/DET watch/NOUN",
        "Zorblat/PROPN was/AUX glimbering/VERB the/DET snarfles/NOUN frabjously/ADV ./PUNCT",
    ],
)
def test_the_table_uses_neighbours_and_shape(expected):
    text = " ".join(pair.split("/")[0] for pair in expected.split())
    assert show(text, pos_tags.tag(text)) == expected


def test_training_learns_a_tag_that_depends_on_the_word_before():
    table = perceptron.train([[("we", "PRON"), ("run", "VERB")], [("a", "DET"), ("run", "NOUN")]] * 30)
    assert show("we run", perceptron.tag_text("we run", table)) == "we/PRON run/VERB"
    assert show("a run", perceptron.tag_text("a run", table)) == "a/DET run/NOUN"


def test_the_table_is_under_2_mb_even_unpacked():
    assert len(gzip.decompress((pos_tags.TABLES / "tagger.json.gz").read_bytes())) < 2_000_000


def test_the_lookup_needs_only_the_standard_library():
    code = "import pos_tags; pos_tags.tag('It works.'); pos_tags.parents()"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, check=True)  # -S hides installed packages


# CoNLL-U


def conllu(*lines):
    """Expand "ID FORM UPOS" to ten columns; keep comments and blank lines."""
    rows = []
    for line in lines:
        if line[:1].isdigit():
            number, form, tag = line.split(" ")
            line = "\t".join([number, form, "_", tag, *"______"])
        rows.append(line)
    return "\n".join(rows) + "\n"


def test_conllu_with_comments_ranges_empty_nodes_and_other_accents():
    text = "Zoë  don't\nwon't. # café"
    first = ["# text = ...", nfd("1 Zoë X"), "2-3 don't _", "2 do AUX", "3 n't PART", "3.1 go _"]
    rest = ["4-5 won't _", "4 will AUX", "5 not PART", "6 . PUNCT", "", "1 # SYM", "2 café INTJ"]
    content = "\ufeff" + conllu(*first, *rest).replace("\n", "\r\n")
    expected = "Zoë/X do/AUX n't/PART won't/AUX ./PUNCT #/SYM café/INTJ"
    assert show(text, pos_tags.tag_with_source(text, content)[0]) == expected
    assert show(nfd(text), pos_tags.tag_with_source(nfd(text), content)[0]) == nfd(expected)


def test_conllu_overrides_precomputed_tags():
    text = STORIES[0].read_text(encoding="utf-8")
    tagged, source = pos_tags.tag_with_source(text, conllu(*(f"1 {word} X" for word in text.split())))
    assert (source, {tag for _, _, tag in tagged}) == ("CoNLL-U file", {"X"})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["# comment", "1 We PRON", "2 walk VERB"], "line 3: .*'walk'.*'run'"),
        (["1 We PRON", "2 run VBP"], "line 2: 'VBP' is not a Universal tag"),
        (["1 We PRON"], "line 1: .*goes on with 'run'"),
        (["1 We PRON", "2 run VERB", "3 on ADP"], "line 3: .*has ended"),
        (["We run"], "line 1: .*tabs"),
        (["1 We PRON", "2-3 run _", "2 run VERB"], "line 2: .*its 2 words"),
        (["2-1 We _"], "line 1: .*does not ascend"),
        ([], "line 1: .*goes on with 'We run'"),
    ],
)
def test_a_wrong_conllu_file_names_the_line(lines, message):
    with pytest.raises(ValueError, match=message):
        pos_tags.tag_with_source("We run", conllu(*lines))


# Dependency parents


def test_document_key_sees_word_breaks_but_not_the_encoding_of_accents():
    assert pos_tags.document_key(["café", "au"]) == pos_tags.document_key((nfd("café"), "au"))
    assert len({pos_tags.document_key(words) for words in (["a", "b"], ["ab"], ["a b"])}) == 3


def assert_has_parents(path):
    for words in words_in([path]):
        parents = pos_tags.parents()[pos_tags.document_key(words)]
        assert len(parents) == len(words)
        assert set(parents) <= set(range(len(words)))


@pytest.mark.parametrize("split", ["dev", "test"])
def test_the_sample_news_has_parents(split):
    assert_has_parents(SAMPLES / "news" / f"{split}.jsonl")


@pytest.mark.parametrize("split", ["dev", "test"])
def test_the_official_documents_have_parents(real_data, split):
    assert_has_parents(real_data("rams") / f"{split}.jsonlines")
    assert_has_parents(real_data("wikievents") / f"{split}.jsonl")


def test_the_parents_give_the_head_f1_of_the_scprg_authors_script(real_data):
    def head(parents, start, end):
        word = start
        while start <= parents[word] <= end and parents[word] != word:
            word = parents[word]
        return word

    predictions = {line["doc_key"]: line for line in read_lines(real_data("scoring") / "rams_dev.jsonl")}
    gold, predicted = Counter(), Counter()
    for event in read_lines(real_data("rams") / "dev.jsonlines"):
        key, parents = (
            event["doc_key"],
            pos_tags.parents()[pos_tags.document_key(sum(event["sentences"], []))],
        )
        for _, span, role in event["gold_evt_links"]:
            gold[key, head(parents, *span), role[len("evt089arg01") :]] += 1
        for start, end, role, _ in predictions[key]["predictions"][0][1:]:
            predicted[key, head(parents, start, end), role] += 1
    assert round(200 * (gold & predicted).total() / (gold.total() + predicted.total()), 4) == 63.3201


# The script


def fails(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 2
    return capsys.readouterr().err


def test_heads_reads_both_formats_and_extends_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(precompute, "spacy_parents", lambda words: [0] * len(words))
    rams = rams_record()
    wiki = {"doc_id": "b", "tokens": ["Go"], "sentences": [[["Go"], "Go"]], "event_mentions": []}
    (tmp_path / "a").write_text(json.dumps(rams, ensure_ascii=False) + "\n\n", encoding="utf-16")
    (tmp_path / "b").write_text(json.dumps([wiki], indent=1), encoding="utf-8-sig")
    main(["heads", str(tmp_path / "a")])
    main(["heads", str(tmp_path / "b")])
    expected = {
        pos_tags.document_key(sum(rams["sentences"], [])): [0] * 12,
        pos_tags.document_key(["Go"]): [0],
    }
    assert json.loads((tmp_path / "heads.json").read_text(encoding="utf-8")) == expected


@pytest.mark.parametrize("content", ["", "Once", "[1]", "{}", '{"tokens": "a b"}', '{"tokens": ["a", ""]}'])
def test_heads_refuses_other_files(tmp_path, capsys, content):
    (tmp_path / "news.jsonl").write_text(content, encoding="utf-8")
    assert "news.jsonl" in fails(capsys, "heads", tmp_path / "news.jsonl")
    assert not (tmp_path / "heads.json").exists()


def test_conllu_never_overwrites(tmp_path, capsys):
    (tmp_path / "story.txt").write_text("We run.", encoding="utf-8")
    (tmp_path / "story.conllu").write_text("corrected", encoding="utf-8")
    assert "would be overwritten" in fails(capsys, "conllu", tmp_path / "story.txt")
    assert (tmp_path / "story.conllu").read_text(encoding="utf-8") == "corrected"


def test_a_missing_file_and_missing_spacy_are_explained(tmp_path, capsys, monkeypatch):
    assert "story.txt" in fails(capsys, "conllu", tmp_path / "story.txt")
    (tmp_path / "story.txt").write_text("We run.", encoding="utf-8")
    monkeypatch.setitem(sys.modules, "spacy", None)
    precompute.english.cache_clear()
    assert "pip install spacy" in fails(capsys, "conllu", tmp_path / "story.txt")


def test_spacy_still_gives_the_recorded_output(tmp_path):
    pytest.importorskip("en_core_web_sm", reason="needs spaCy and en_core_web_sm, which are optional")
    for text, expected in SPACY_SPLITS:
        assert [word for word, _ in precompute.spacy_words(text)] == expected.split()
    text = STORIES[0].read_text(encoding="utf-8")
    (tmp_path / "story.txt").write_text(text, encoding="utf-8")
    main(["conllu", str(tmp_path / "story.txt")])
    written = (tmp_path / "story.conllu").read_text(encoding="utf-8")
    assert pos_tags.tag_with_source(text, written)[0] == pos_tags.tag(text)
