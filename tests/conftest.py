import contextlib
import http.server
import importlib.util
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import hypothesis
import pytest
import torch
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

import bert
from eventlens import viewer
from eventlens.extract import cli as extract_cli
from eventlens.probe import cli as probe_cli

ROOT = Path(__file__).parent.parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "Ann woke at 7. She didn’t eat. Later, at the café, Bo paid for 12 teas! They left. Night fell slowly."
)
STORED_TEXT = "Police arrested a man in Dover. A driver died in hospital. The club hired a coach."

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def shake(model):
    """transformers starts biases at zero, norms at one and attention flat, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model.eval()


def tiny_encoder(folder, kind="BertModel", **changes):
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    model_class = getattr(transformers, kind)
    model = shake(model_class(model_class.config_class(**sizes | changes, attn_implementation="eager")))
    model.save_pretrained(folder)
    return model


def tiny_llama(folder, shard="1GB", **changes):
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=4
    )
    config = transformers.LlamaConfig(
        **sizes | {"num_key_value_heads": 2} | changes, attn_implementation="eager"
    )
    model = shake(transformers.LlamaForCausalLM(config))
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def edit_json(path, **changes):
    """A value of None removes its key."""
    edited = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not None}))


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def rams_record(key="a", filler=0):
    sentences = [
        ["so"] * filler + ["Zoë", "met", "Bo", "Li", "."],
        ["It", "was", "in", "Oslo", ",", "Norway", "."],
    ]
    trigger = [filler + 1] * 2
    links = [([filler, filler], "evt001arg01host"), ([filler + 2, filler + 3], "evt001arg02guest")]
    links.append(([filler + 8] * 2, "evt001arg03place"))
    return {
        "doc_key": key,
        "sentences": sentences,
        "evt_triggers": [[*trigger, [["contact.meet.n/a", 1.0]]]],
        "gold_evt_links": [[trigger, span, role] for span, role in links],
    }


def rams_folder(folder):
    for first, split in [(0, "dev"), (4, "train"), (8, "test")]:
        write_lines(folder / f"{split}.jsonlines", [rams_record(f"{split}{i}", first + i) for i in range(4)])
    return folder


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, env=os.environ | environment
    )


@contextlib.contextmanager
def serving(handler):
    """The address of a loopback server."""
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_close(ours, theirs):
    """Within 1e-4, relative to the largest value where that is over one."""
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= 1e-4 * max(1, theirs.abs().max())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("eventlens.extract.corpus.cache", lambda: tmp_path / "cache")


@pytest.fixture(scope="session")
def real_data():
    """real_data("rams") is that folder under $EVENTLENS_DATA. Without it the test is skipped."""

    def find(name):
        if not os.environ.get("EVENTLENS_DATA") or not Path(os.environ["EVENTLENS_DATA"], name).exists():
            pytest.skip(f"EVENTLENS_DATA does not name a folder with {name} in it")
        return Path(os.environ["EVENTLENS_DATA"], name)

    return find


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """Random weights under MiniLM's real tokenizer."""
    folder = tmp_path_factory.mktemp("encoder")
    tiny_encoder(folder, vocab_size=30522, max_position_embeddings=128)
    shutil.copyfile(bert.fetch(MINILM, "tokenizer.json"), folder / "tokenizer.json")
    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Random weights under SmolLM2's real tokenizer."""
    folder = tmp_path_factory.mktemp("llama")
    tiny_llama(folder, vocab_size=49152, max_position_embeddings=4096)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(bert.fetch(SMOL, file), folder / file)
    return folder


@pytest.fixture(scope="session")
def llama_3(tmp_path_factory):
    """Random weights under Llama 3's real tokenizer, from Meta's own package."""
    folder = tmp_path_factory.mktemp("llama3")
    tiny_llama(folder, vocab_size=128256)
    vocabulary = Path(importlib.util.find_spec("llama_models").origin).parent / "llama3/tokenizer.model"
    TikTokenConverter(str(vocabulary)).converted().save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.role }}\n\n{{ message.content }}\n\n{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


@pytest.fixture(scope="session")
def sample_run(tmp_path_factory):
    """The README's first run, a little shorter."""
    folder = tmp_path_factory.mktemp("sample") / "run"
    assert (
        extract_cli.main(["--dataset", "sample", "--preset", "quick", "--epochs", "5", "--out", str(folder)])
        == 0
    )
    return folder


@pytest.fixture(scope="session")
def stored(tmp_path_factory, encoder, chat_model):
    """What the release of format 1 writes, on tiny models: run/, probe/, and events.json for STORED_TEXT."""
    folder = tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", "3105e03"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with commit 3105e03 in its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "code", filter="data")

    def old(script, *args):
        done = python(folder / "code" / script, *args, "--device", "cpu", "--dtype", "float32", "--json")
        assert done.returncode == 0, done.stderr
        return done.stdout

    old("scprg.py", "--dataset", "sample", "--model", encoder, "--epochs", 15, "--out", folder / "run")
    (folder / "events.json").write_bytes(
        old("scprg.py", "--checkpoint", folder / "run", "--text", STORED_TEXT)
    )
    (folder / "a.txt").write_text("Ann woke. She ate. Bo sang. He left.")
    (folder / "b.txt").write_text("Cy ran. He fell. Di came. She laughed.")
    old("llama.py", "--probe", folder, "--model", chat_model, "--out", folder / "probe")
    return folder


class Command:
    def __init__(self, main, capsys):
        self.main, self.capsys = main, capsys

    def run(self, args, expected):
        self.capsys.readouterr()
        try:
            status = self.main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        self.out, self.err = self.capsys.readouterr()
        assert status == expected, self.err

    def __call__(self, *args):
        self.run([*args, "--json"], 0)
        return json.loads(self.out)

    def text(self, *args):
        self.run(args, 0)
        return self.out

    def refuses(self, *args):
        self.run(args, 2)
        assert not self.out
        return self.err


@pytest.fixture
def scprg_py(capsys):
    return Command(extract_cli.main, capsys)


@pytest.fixture
def llama_py(capsys):
    return Command(probe_cli.main, capsys)


@pytest.fixture
def bert_py(capsys):
    return Command(viewer.main, capsys)


@pytest.fixture
def story(tmp_path):
    (tmp_path / "tale.txt").write_text(STORY, encoding="utf-8")
    return tmp_path / "tale.txt"
