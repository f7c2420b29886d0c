import contextlib
import hashlib
import http.server
import io
import json
import tarfile
import unicodedata

import pytest
from conftest import rams_record, read_lines, serving
from hypothesis import given, settings
from hypothesis import strategies as st

import data
from eventlens import files
from eventlens.extract import corpus
from eventlens.extract.corpus import Corpus
from eventlens.extract.labels import read_documents

NEWS = files.SAMPLES / "news"
RECORDS = [rams_record(), read_lines(NEWS / "dev.jsonl")[0]]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def test_both_formats():
    rams, wiki = data.documents(LINES, "f")
    assert rams.events[0].trigger == (1, 2) and rams.sentence == [0] * 5 + [1] * 7 and not rams.complete
    assert rams.events[0].arguments[1] == data.Argument((2, 4), "guest")
    given = RECORDS[1]["event_mentions"][0]
    assert [" ".join(wiki.words[slice(*a.span)]) for a in wiki.events[0].arguments] == [
        a["text"] for a in given["arguments"]
    ]
    assert wiki.events[0].key == f"{wiki.key}-0" and wiki.complete


@pytest.mark.parametrize(
    ("dataset", "counts"),
    [("rams", [(924, 2188), (871, 2023)]), ("wikievents", [(345, 428), (365, 566)])],
)
def test_the_papers_table_1(real_data, dataset, counts):
    splits = Corpus(dataset, real_data(dataset)).held_out.values()
    assert [(len(s.events), sum(len(e.arguments) for _, e in s.events)) for s in splits] == counts
    assert all(split.parents for split in splits)


@pytest.mark.parametrize(
    "raw",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("cp1252"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        unicodedata.normalize("NFD", LINES).encode(),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf-blank", "nfd", "array", "indented-array", "indented-objects"],
)
def test_data_files_as_people_save_them(tmp_path, raw):
    (tmp_path / "mes données.json").write_bytes(raw)
    assert list(read_documents(tmp_path / "mes données.json")) == list(data.documents(LINES, "f"))


def test_errors_name_the_file_and_line():
    for line, message in [
        ('{"doc_key": ', "f, line 3: broken JSON"),
        (json.dumps(rams_record()), "f, line 3: the document a is there twice"),
        (
            json.dumps(rams_record("b") | {"sentences": [["Hi", "you"]]}),
            "f, line 3: the span .* outside the 2 words",
        ),
        ('{"doc_key": "b"}', "f, line 3: the field 'sentences' is missing"),
        ('{"doc_id": "b", "tokens": ["A", "b"], "sentences": [["A", "b"]]}', "each sentence is written"),
        (json.dumps(rams_record("b") | {"evt_triggers": [["1", "1", [["x"]]]]}), "a number is in quotes"),
    ]:
        with pytest.raises(ValueError, match=message):
            list(data.documents(LINES + line, "f"))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_record_gives_a_sound_document_or_a_clear_error(draw):
    record = node = json.loads(json.dumps(draw.draw(st.sampled_from(RECORDS))))
    while True:
        key = draw.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], list | dict) and node[key] and draw.draw(st.integers(0, 4))):
            break
        node = node[key]
    node[key] = draw.draw(JSON)
    try:
        (document,) = data.documents(json.dumps(record), "f")
    except data.InputError as error:
        assert str(error).startswith("f, line 1: ")
    else:
        spans = [span for e in document.events for span in [e.trigger, *(a.span for a in e.arguments)]]
        assert all(document.words[start:end] and start >= 0 for start, end in spans)
        assert len(document.sentence) == len(document.words)


def test_the_ontology_ignores_letter_case():
    shouted = (
        LINES.splitlines()[0].replace('"a"', '"b"').replace("contact", "CONTACT").replace("guest", "HOST")
    )
    ontology = data.infer_ontology(data.documents(LINES.splitlines()[0] + shouted, "f"))
    assert ontology == {"contact.meet.n/a": {"host": 2, "guest": 1, "place": 1}}


def test_limit_counts_events():
    documents = Corpus("sample", limit=4).train
    assert sum(len(document.events) for document in documents) == 4
    whole = {document.key: document for document in Corpus("sample").train}
    assert all(d.complete == (d.events == whole[d.key].events) for d in documents)


def archive(**extra):
    members = {f"RAMS_1.0c/data/{split}.jsonlines": json.dumps(rams_record(split)) for split in corpus.SPLITS}
    members[f"RAMS_1.0c/scorer/{corpus.ONTOLOGY}"] = "contact.meet.n/a host 1 guest 2 topic 1\n"
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, text in (members | extra).items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def test_only_the_expected_members_of_an_archive_are_read(tmp_path):
    (tmp_path / "RAMS_1.0c.tar.gz").write_bytes(archive(**{"../outside.txt": "x", "RAMS_1.0c/run.py": "x"}))
    for place in (tmp_path / "RAMS_1.0c.tar.gz", tmp_path):
        assert Corpus("rams", place).ontology == {
            "contact.meet.n/a": {"host": 1, "guest": 2, "topic": 1, "place": 1}
        }
    assert not [*tmp_path.rglob("outside.txt"), *tmp_path.rglob("run.py")]


@pytest.fixture
def served(monkeypatch):
    """A loopback server: path -> (the bytes sent, the length announced)."""
    pages = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body, length = pages.get(self.path[1:], (b"", 0))
            self.send_response(200 if body else 404)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    with serving(Handler) as address:
        monkeypatch.setattr(corpus, "ADDRESS", dict.fromkeys(corpus.ADDRESS, f"{address}/"))
        monkeypatch.delenv("EVENTLENS_DATA", raising=False)
        yield pages


def test_a_bad_download_leaves_nothing_and_a_good_one_is_kept(served, scprg_py, tmp_path, monkeypatch):
    good = archive()
    flipped = good[:-6] + bytes([good[-6] ^ 1]) + good[-5:]
    unparsable = archive(**{"RAMS_1.0c/data/dev.jsonlines": "{"})
    for page in [
        (b"", 0),
        (good[:-9], len(good)),
        (good[:200], 0),
        (flipped, 0),
        (b"<html>", 6),
        (unparsable, 0),
    ]:
        served["RAMS_1.0c.tar.gz"] = page
        message = scprg_py.refuses("--dataset", "rams")
        assert all(
            part in message
            for part in [corpus.ADDRESS["rams"], str(corpus.cache() / "rams"), "--dataset sample"]
        )
        assert not any(corpus.cache().iterdir())
    served["RAMS_1.0c.tar.gz"] = good, len(good)
    assert Corpus("rams").train[0].key == "train"
    served.clear()
    (tmp_path / "rams").mkdir()  # an empty folder does not hide the cache
    monkeypatch.setenv("EVENTLENS_DATA", str(tmp_path))
    assert "topic" in Corpus("rams").ontology["contact.meet.n/a"]


def test_wikievents_downloads_only_with_the_right_checksums(served, monkeypatch):
    for split in corpus.SPLITS:
        served[f"{split}.jsonl"] = (NEWS / f"{split}.jsonl").read_bytes(), 0
        served[f"coref/{split}.jsonlines"] = b'{"doc_key": "a", "clusters": []}', 0
    with pytest.raises(OSError, match="dev.jsonl .* not the published file"):
        Corpus("wikievents")
    monkeypatch.setattr(
        corpus, "SHA256", {name: hashlib.sha256(served[name][0]).hexdigest() for name in corpus.SHA256}
    )
    assert Corpus("wikievents").held_out["dev"].clusters == {"a": {}}


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (tmp_path / "RAMS.tar.gz").write_bytes(archive(**{"../../outside.json": "x"}))
    with pytest.raises(ValueError, match="not a sound tar archive"):
        Corpus("rams", tmp_path / "RAMS.tar.gz")
    assert not list(tmp_path.rglob("outside.json"))


def test_wikievents_six_files_saved_by_hand_into_one_folder(tmp_path):
    for split in corpus.SPLITS:
        (tmp_path / f"{split}.jsonl").write_bytes((NEWS / f"{split}.jsonl").read_bytes())
        (tmp_path / f"{split}.jsonlines").write_text('{"doc_key": "a", "clusters": []}')
    found = Corpus("wikievents", tmp_path)
    assert found.held_out["dev"].clusters == {"a": {}} and len(found.held_out["test"].documents) == 20
    assert all(d.events for d in found.train) and not all(d.events for d in Corpus(str(tmp_path)).train)
