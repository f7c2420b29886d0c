"""Folders of format 1, written by commit 3105e03 itself, open whole."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import STORED_TEXT, read_lines

from eventlens import files


def within(old, new):
    """Everything in `old` is in `new`."""
    if isinstance(old, dict):
        return all(within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return all(map(within, old, new, strict=True))
    return new == (pytest.approx(old, abs=2e-4) if isinstance(old, float) else old)


def test_a_run_of_format_1_finds_what_it_found(scprg_py, stored):
    run = ["--checkpoint", stored / "run", "--dtype", "float32"]
    assert within(json.loads((stored / "events.json").read_bytes()), scprg_py(*run, "--text", STORED_TEXT))
    scprg_py(*run, "--predict", files.SAMPLES / "news/test.jsonl", "--out", "out")
    assert within(
        read_lines(stored / "run/test.predictions.jsonl"), read_lines(Path("out/predictions.jsonl"))
    )


def test_a_run_of_format_1_can_be_started_from_and_is_never_written_to(scprg_py, stored):
    before = {path: path.read_bytes() for path in shutil.copytree(stored / "run", Path("old")).iterdir()}
    metrics = scprg_py("--dataset", "sample", "--model", "old", "--limit", 20, "--epochs", 1, "--out", "old")
    assert metrics["folder"] == "old-2" and metrics["dev"]["span"]["f1"] > 20
    assert before == {path: path.read_bytes() for path in Path("old").iterdir()}


def test_its_ontology_may_be_saved_again_but_not_sorted(scprg_py, stored):
    path = shutil.copytree(stored / "run", Path("old")) / "ontology.json"
    path.write_text(json.dumps(ontology := json.loads(path.read_bytes())))
    assert scprg_py("--checkpoint", "old", "--text", STORED_TEXT)["events"][0]["type"] == "Justice.Arrest"
    path.write_text(json.dumps(ontology, sort_keys=True))
    assert "sorted keys" in scprg_py.refuses("--checkpoint", "old", "--text", STORED_TEXT)


def test_a_probe_of_format_1_gives_its_tests_and_its_stories(llama_py, stored):
    old, new = (
        json.loads((stored / "probe/results.json").read_bytes()),
        llama_py("--analyse", stored / "probe"),
    )
    assert within(old | {"format": 2}, new) and not new["tests"]["claims"]
    assert ">laughed</span>" in Path(new["folder"], "report.html").read_text("utf-8")
