import json
import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as xml
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from conftest import ROOT, assert_close, edit_json, rams_folder, rams_record, read_lines, write_lines

import scprg
from eventlens import files
from eventlens.extract import run, store, triggers
from eventlens.extract.corpus import Corpus
from eventlens.figures import tsne


@pytest.fixture
def small(encoder):
    return ["--dataset", "sample", "--model", encoder, "--limit", 40, "--device", "cpu"]


def weights(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def test_the_sample_run_learns_and_its_files_agree(scprg_py, sample_run):
    metrics = json.loads((sample_run / "metrics.json").read_bytes())
    assert metrics["test"]["span"]["f1"] > 60 and metrics["test"]["trigger"]["f1"] > 80
    assert len({path.stat().st_mode for path in sample_run.glob("[!.]*")}) == 1
    scored = scprg_py("--dataset", "sample", "--score", sample_run / "test.predictions.jsonl")
    assert scored["span"] == metrics["test"]["span"] and scored["head"] == metrics["test"]["head"]
    printed = scprg_py.text("--dataset", "sample", "--preset", "quick", "--epochs", 5, "--out", sample_run)
    assert "held-out item (model-written" in printed and "already holds" in scprg_py.err


def test_the_report_has_every_figure_and_needs_nothing_else(sample_run):
    page = (sample_run / "report.html").read_text("utf-8")
    assert all(f"(Fig. {number}" in page for number in (2, 4, 5, 6, 7)) and "Not drawn" not in page
    assert "<script" not in page and 'src="' not in page
    drawn = [xml.fromstring("<svg" + part.split("</svg>")[0] + "</svg>") for part in page.split("<svg")[1:]]
    assert len(drawn) == 12 and "nan" not in "".join(str(e.attrib) for svg in drawn for e in svg.iter())


def test_predictions_ignore_gold_and_a_moved_run_needs_no_network(
    scprg_py, sample_run, tmp_path, monkeypatch
):
    records = read_lines(files.SAMPLES / "news/test.jsonl")
    for record in records:
        del record["entity_mentions"]
        for event in record["event_mentions"]:
            event["arguments"], event["event_type"] = [], event["event_type"].upper()
    monkeypatch.delattr("bert.fetch")
    moved = shutil.copytree(sample_run, tmp_path / "moved é")
    scprg_py(
        "--checkpoint", moved, "--predict", write_lines(tmp_path / "bare.jsonl", records), "--out", "out"
    )
    found = read_lines(tmp_path / "out/predictions.jsonl")
    assert found == read_lines(sample_run / "test.predictions.jsonl")
    assert sum(len(line["predictions"][0]) - 1 for line in found) > 50
    assert "already holds" in scprg_py.refuses(
        "--checkpoint", moved, "--predict", "bare.jsonl", "--out", "out"
    )


KILLED_WHILE_SAVING = """
import os, signal, sys, safetensors.torch
from eventlens.extract import cli, run
run.SAVE_EVERY, save, calls = 0, safetensors.torch.save_file, []
def dying(tensors, path, notes):
    save(tensors, path, notes)
    calls.append(path)
    if len(calls) == 7:
        os.truncate(path, 100)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
safetensors.torch.save_file = dying
cli.main(sys.argv[1:])
"""


def test_a_killed_run_resumes_to_the_same_weights(scprg_py, small, monkeypatch):
    args = [*map(str, small), "--epochs", "3", "--preset", "quick"]
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, *args, "--out", "broken"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode not in (0, 1, 2)
    whole = scprg_py(*args, "--out", "whole")
    monkeypatch.delattr("bert.fetch")  # resuming needs nothing outside the folder
    resumed = scprg_py(*args, "--out", "broken")
    assert "Resuming at step 5 of 15" in scprg_py.err
    assert resumed["history"] == whole["history"] and resumed["best_epoch"] > 1
    torch.testing.assert_close(weights("broken"), weights("whole"), atol=0, rtol=0)
    assert sorted(os.listdir("broken")) == sorted(os.listdir("whole"))


@pytest.mark.parametrize("fault", ["disk", "ctrl-c"])
def test_a_full_disk_or_ctrl_c_leaves_the_last_checkpoint(scprg_py, small, monkeypatch, fault):
    save, calls = safetensors.torch.save_file, []

    def failing(tensors, path, notes):
        calls.append(path)
        if len(calls) == 2:
            path.write_bytes(b"half")
            if fault == "ctrl-c":
                raise KeyboardInterrupt  # not a real SIGINT, which a background job ignores
            raise safetensors.SafetensorError("No space left on device")
        save(tensors, path, notes)

    monkeypatch.setattr(run, "SAVE_EVERY", 0)
    monkeypatch.setattr(safetensors.torch, "save_file", failing)
    scprg_py.run([*small, "--epochs", 1], 2 if fault == "disk" else 130)
    assert "same command" in scprg_py.err
    scprg_py(*small, "--epochs", 1)
    assert "Resuming at step 1 " in scprg_py.err


def test_no_run_overwrites_another(scprg_py, small, story):
    args = [*small, "--epochs", 1]
    first = scprg_py(*args)["folder"]
    assert "preset quick" in scprg_py.err
    before = {path: path.read_bytes() for path in Path(first).iterdir()}
    assert scprg_py(*args, "--seed", 1)["folder"] == first + "-2"
    assert "differs in seed" in scprg_py.refuses(*args, "--seed", 1, "--out", first)
    assert "differs in data" in scprg_py.refuses(*args, "--limit", 30, "--out", first)
    assert "other files" in scprg_py.refuses(*args, "--out", story.parent)
    assert "Cannot write" in scprg_py.refuses(*args, "--out", story / "run")
    assert {path: path.read_bytes() for path in Path(first).iterdir()} == before
    edit_json(Path(first, "run.json"), format=3)
    assert "Upgrade eventlens" in scprg_py.refuses("--checkpoint", first, "--text", "Hello")
    assert "Upgrade eventlens" in scprg_py.refuses(*args, "--out", first)


@pytest.mark.parametrize(
    "options",
    [
        "--preset paper",
        "--preset base",
        "--preset large",
        "--pooling softmax",
        "--dtype float32",
        "--dtype bfloat16",
    ]
    + [f"--without {parts}" for parts in ("stcp", "rlig", "ase", "stcp rlig", "stcp rlig ase")],
)
def test_every_preset_and_ablation_lowers_its_loss(scprg_py, encoder, tmp_path, options):
    folder = rams_folder(tmp_path / "own")
    history = scprg_py("--dataset", folder, "--model", encoder, "--epochs", 8, *options.split())["history"]
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_rams_run_asks_for_the_trigger_and_its_type(scprg_py, encoder, tmp_path):
    folder = rams_folder(tmp_path / "own")
    unseen = json.loads(json.dumps(rams_record("new")).replace("contact.meet", "life.die"))
    write_lines(folder / "test.jsonlines", [rams_record(filler=3000), unseen])
    (folder / "event_role_multiplicities.txt").write_text("move.walk place 1")
    metrics = scprg_py("--dataset", folder, "--model", encoder, "--epochs", 1, "--out", "run")
    assert metrics["test"]["span"]["gold"] == 6 and "trigger" not in metrics["test"]
    assert "--trigger" in scprg_py.refuses("--checkpoint", "run", "--text", "Al met Bo.")
    args = ["--checkpoint", "run", "--text", "Al didn't meet Bo.", "--trigger", "did"]
    assert "--event" in scprg_py.refuses(*args) and all(name.startswith("scprg.") for name in weights("run"))
    assert [e["type"] for e in scprg_py(*args, "--event", "move.walk")["events"]] == ["move.walk"]
    other = write_lines(tmp_path / "other.jsonl", [unseen])
    assert "none of the event types" in scprg_py.refuses("--checkpoint", "run", "--predict", other)


def test_the_paper_preset_is_the_paper(scprg_py, small):
    recipe = scprg_py(*small, "--preset", "paper", "--epochs", 1, "--out", "run")["recipe"]
    published = {"batch": 8, "rate": 3e-5, "head_rate": 1e-4, "warmup": 0.05}
    assert {key: recipe[key] for key in published} == published
    assert all(name.startswith("scprg.") for name in weights("run"))
    assert "--event" in scprg_py.refuses("--checkpoint", "run", "--text", "Al met Bo.", "--trigger", "met")


def test_tsne_keeps_clusters_apart():
    random = np.random.default_rng(0)
    labels = np.arange(60) % 3
    points = tsne(3 * random.normal(size=(3, 20))[labels] + random.normal(size=(60, 20)))
    nearest = np.linalg.norm(points[:, None] - points, axis=-1).argsort(1)[:, 1:10]
    assert (labels[nearest] == labels[:, None]).all()


def test_commands_started_together_share_a_folder_only_if_they_are_the_same(scprg_py, small):
    command = [sys.executable, ROOT / "scprg.py", *map(str, small), "--epochs", "3", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [subprocess.Popen([*command, "--seed", seed], **pipes) for seed in "001"]
    outputs = [process.communicate() for process in started]
    a, b, c = (json.loads(out) for out, _ in outputs)
    assert a == b and c["folder"] != a["folder"] and sum("epochs of" in err for _, err in outputs) == 2
    alone = scprg_py(*small, "--epochs", 3, "--out", "alone")
    torch.testing.assert_close(weights(a["folder"]), weights(alone["folder"]), atol=0, rtol=0)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 99)])
def test_a_run_without_its_weights_is_trained_again(scprg_py, small, damage):
    folder = scprg_py(*small, "--epochs", 1)["folder"]
    before = {name: weight.clone() for name, weight in weights(folder).items()}
    damage(Path(folder, "model.safetensors"))
    assert "train again" in scprg_py.refuses("--checkpoint", folder, "--text", "Hi")
    assert scprg_py(*small, "--epochs", 1)["folder"] == folder and "finished" not in scprg_py.err
    torch.testing.assert_close(weights(folder), before)


def test_a_lost_report_is_written_again_without_training(scprg_py, small):
    first = scprg_py(*small, "--epochs", 1, "--out", "run")
    Path("run/report.html").unlink()
    assert scprg_py(*small, "--epochs", 1, "--out", "run") == first and "epochs of" not in scprg_py.err
    assert Path("run/report.html").is_file()


def test_sorting_the_keys_of_a_runs_files_changes_nothing(scprg_py, sample_run):
    text = ["--text", "Police arrested Al. Bo died. The firm hired Cy."]
    for path in shutil.copytree(sample_run, Path("sorted")).glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True))
    assert scprg_py("--checkpoint", "sorted", *text) == scprg_py("--checkpoint", sample_run, *text)


def test_the_preset_suits_the_encoder_and_the_sample_is_quick_on_any_device(tmp_path):
    sample, gpu = Corpus("sample"), torch.device("cuda")
    assert run.choose_preset(sample, None, gpu) == "quick"
    assert run.choose_preset(Corpus(str(rams_folder(tmp_path / "own"))), None, gpu) == "base"
    for width, preset in [(384, "quick"), (768, "base"), (1024, "large")]:
        transformers.RobertaConfig(hidden_size=width).save_pretrained("model")
        assert run.choose_preset(sample, "model", torch.device("cpu")) == preset


def test_the_command_trains_by_the_lessons_loop(scprg_py, encoder, tmp_path):
    folder = rams_folder(tmp_path / "own")
    scprg_py("--dataset", folder, "--model", encoder, "--epochs", 1, "--dtype", "float32", "--out", "run")
    model = scprg.train(Corpus(str(folder)).train, model=str(encoder), epochs=1)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()), atol=0, rtol=0)


def test_a_folder_with_new_weights_is_another_encoder(scprg_py, small, encoder):
    args = [*small, "--epochs", 1, "--model", shutil.copytree(encoder, "own"), "--out", "run"]
    scprg_py(*args)
    safetensors.torch.save_file({name: 2 * weight for name, weight in weights("own").items()}, "own/new")
    os.replace("own/new", "own/model.safetensors")
    assert "differs in weights" in scprg_py.refuses(*args)


def test_a_new_run_starts_with_all_that_an_earlier_one_knew(sample_run, tmp_path):
    """Its ontology is in the opposite order, after a type and a role that the earlier run never saw."""
    earlier = store.load(sample_run, torch.device("cpu"), torch.float32)
    known = reversed(earlier.model.vocabulary.ontology.items())
    lines = [" ".join([kind, *(f"{role} {n}" for role, n in roles.items())]) for kind, roles in known]
    own = shutil.copytree(files.SAMPLES / "news", tmp_path / "own")
    (own / "event_role_multiplicities.txt").write_text("\n".join(["Bake Baker 1", *lines]))
    corpus, recipe = Corpus(str(own)), replace(scprg.PRESETS["quick"], model=str(sample_run))
    later = run.untrained(corpus, recipe, {})

    events, models = Corpus("sample").split("dev").events[:12], (later.model.eval(), earlier.model)
    assert len({event.type for _, event in events}) > 3
    ours, theirs = (m.read([m.vocabulary.example(*pair) for pair in events]) for m in models)
    assert_close(ours.logits, theirs.logits)
    passage = triggers.passage(earlier.model, events[0][0], (0, 9))
    ours, theirs = (each.triggers.read(each.model, [passage])[0] for each in (later, earlier))
    np.testing.assert_allclose(ours[:, :2], theirs[:, :2], atol=1e-4)
    np.testing.assert_allclose(ours[:, :2:-1], theirs[:, 2:], atol=1e-4)


@pytest.mark.parametrize(
    ("before", "options", "rate"),
    [
        ("--preset base", "", 5e-5),
        ("--preset base", "--preset paper", 3e-5),
        ("--preset paper", "--preset quick", 2e-4),
        ("--without rlig", "", 2e-4),
        ("--preset large", "--without stcp rlig", 2e-5),
    ],
)
def test_a_run_can_start_from_one_of_another_kind(scprg_py, small, tmp_path, before, options, rate):
    scprg_py(*small, "--epochs", 2, *before.split(), "--out", "earlier")
    earlier = {path: path.read_bytes() for path in Path("earlier").iterdir()}
    args = ["--dataset", rams_folder(tmp_path / "own"), "--model", "earlier", "--epochs", 1, *options.split()]
    assert "differs in" in scprg_py.refuses(*args, "--out", "earlier")
    scprg_py(*args, "--out", "later")
    assert earlier == {path: path.read_bytes() for path in Path("earlier").iterdir()}

    name = "scprg.encoder.layers.0.up.weight"  # Adam's first step moves a weight by its rate at most
    assert (weights("later")[name] - weights("earlier")[name]).abs().max() == pytest.approx(rate, rel=0.05)
    shutil.rmtree("earlier")
    assert scprg_py("--checkpoint", "later", "--predict", "own/dev.jsonlines")["count"] == 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_matching_is_learned_and_kept_by_a_small_run_that_starts_from_it(scprg_py, small, monkeypatch, dtype):
    options = ["--epochs", 1, "--dtype", dtype]
    with monkeypatch.context() as patch:
        patch.setattr(scprg, "LARGE", 40)
        scprg_py(*small, *options, "--out", "earlier")
    scprg_py(*small, *options, "--model", "earlier", "--without", "rlig", "--out", "later")
    earlier, later = (weights(name)["scprg.query"].flatten() for name in ("earlier", "later"))
    assert torch.cosine_similarity(earlier, later, dim=0) > 0.5 and not earlier.equal(later)
    for name, has_rlig in [("earlier", True), ("later", False)]:
        assert ("With role guidance" in Path(name, "report.html").read_text("utf-8")) == has_rlig
