"""What holds for both commands: the project's layout, and mistakes about models, devices and options."""

import ast
import contextlib
import http.server
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SMOL, edit_json, python, serving, tiny_encoder, tiny_llama, write_lines

import bert
import llama
from eventlens import files, hardware
from eventlens.extract.text import Extractor

OURS = {"bert", "llama", "scprg", "data", "stats", "pos_tags", "eventlens"}
LESSON = {f"eventlens/probe/{name}.py" for name in ("settings", "experiment", "segment")}
UNDER_BOTH = {"pos_tags", "eventlens.InputError", "eventlens.Unreadable", "eventlens.sentences"}
SOURCE = [path for name in OURS for path in [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py")]]


def may_import(path):
    if path in LESSON:
        return UNDER_BOTH | {"llama", "stats", *(name[:-3].replace("/", ".") for name in LESSON)}
    if path.startswith("pos_tags") or path == "eventlens/sentences.py":
        return UNDER_BOTH
    return OURS if path.startswith("eventlens") else {"bert", "data"} if path == "scprg.py" else set()


def test_imports_point_one_way_and_the_lesson_keeps_to_itself():
    for path in SOURCE:
        name, tree = path.relative_to(ROOT).as_posix(), ast.parse(path.read_bytes())
        body = [n for n in tree.body if "__main__" not in ast.unparse(getattr(n, "test", []))]
        nodes = [node for top in body for node in ast.walk(top)]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        names += [f"{node.module}.{alias.name}" for node in froms for alias in node.names]
        packages = {each.split(".")[0] for each in names}
        for each in (each for each in names if each.split(".")[0] in OURS):
            assert any(f"{each}.".startswith(f"{allowed}.") for allowed in may_import(name)), (name, each)
        assert not packages & {"transformers", "scipy", "pandas", "matplotlib", "pickle"}, name
        if name in LESSON or "/" not in name:
            assert not packages & {"argparse", "tqdm", "os", "sys"}, name
            assert not any(isinstance(node, ast.Name) and node.id in ("print", "open") for node in nodes), (
                name
            )


def test_the_root_files_work_alone(tmp_path, encoder, chat_model):
    for name in ("bert.py", "data.py", "scprg.py", "llama.py", "stats.py"):
        shutil.copy(ROOT / name, tmp_path)
    code = f"""import sys; sys.modules["eventlens"] = sys.modules["pos_tags"] = None
import data, scprg, llama, stats, torch
train, dev = (data.read({str(files.SAMPLES / "news")!r} + f"/{{name}}.jsonl") for name in ("train", "dev"))
found = list(scprg.train(train, epochs=2, model={str(encoder)!r}).predict(dev))
print([e.key for e in found] == [e.key for d in dev for e in d.events])
print(*llama.Llama.from_pretrained({str(chat_model)!r})(torch.tensor([[5, 6]])).logits.shape)
print(stats.wilcoxon([1, 2], [0, 0]).pvalue)
print(scprg.__file__)"""
    printed = python("-c", code, PYTHONPATH="").stdout.decode().splitlines()
    assert printed == ["True", "1 2 49152", "0.5", str(tmp_path / "scprg.py")]


@pytest.mark.parametrize("script", ["scprg.py", "llama.py"])
def test_an_edit_is_run_beside_the_earlier_results_and_its_bug_shows(
    script, tmp_path, encoder, chat_model, story
):
    for path in [*ROOT.glob("*.py"), ROOT / "eventlens", ROOT / "pos_tags"]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
    args, line, edit = {
        "scprg.py": (
            ["--dataset", "sample", "--limit", 16, "--epochs", 1, "--model", encoder],
            "F.softplus(too_low) + ",
            "",
        ),
        "llama.py": (
            ["--probe", story, "--model", chat_model],
            "mixed.transpose(1, 2)",
            "0 * mixed.transpose(1, 2)",
        ),
    }[script]
    source = Path(script).read_text("utf-8")

    def run_with(text):
        Path(script).write_text(source.replace(line, text), encoding="utf-8")
        return python("-B", script, *args, "--out", "out", "--json")

    first = json.loads(run_with(line).stdout)
    kept = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    edited = run_with(edit)
    second, key = json.loads(edited.stdout), "history" if script == "scprg.py" else "tests"
    assert second["folder"] == "out-2" and second[key] != first[key] and b"other code" in edited.stderr
    assert kept == {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    broken = run_with('int("oops") + ' + line)
    assert broken.returncode == 1 and b"Traceback" in broken.stderr and b"oops" in broken.stderr


def test_the_python_api_changes_no_setting(monkeypatch, stored):
    monkeypatch.delattr("ctypes.CDLL")
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    before = dict(os.environ)
    assert Extractor(stored / "run")("Police arrested a man.") and dict(os.environ) == before


def test_quick_tasks_do_not_import_torch(llama_py, chat_model, story, stored):
    llama_py("--probe", story, "--model", chat_model, "--out", "out")
    for script, *args in [
        ("scprg.py", "--help"),
        ("llama.py", "--help"),
        ("bert.py", "--help"),
        ("llama.py", "--analyse", "out"),
        ("scprg.py", "--dataset", "sample", "--score", stored / "run/dev.predictions.jsonl"),
    ]:
        done = python("-X", "importtime", ROOT / script, *args)
        assert done.returncode == 0 and b" eventlens" in done.stderr and b" torch" not in done.stderr


def test_a_cached_model_works_offline_on_an_ascii_console(story):
    story.write_text("Zoë saw 雨.", encoding="utf-8")
    llama.Config.from_pretrained(SMOL), llama.weight_files(SMOL), llama.Tokenizer(SMOL)  # fills the cache
    args = "--segment", story, "--model", SMOL
    done = python(ROOT / "llama.py", *args, HF_HUB_OFFLINE="1", PYTHONIOENCODING="ascii")
    assert b"Zo\\xeb saw \\u96e8." in done.stdout


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda m: edit_json(m / "config.json", model_type="gpt2"), "gpt2"),
        (lambda m: edit_json(m / "config.json", quantization_config={"bits": 4}), "quantised"),
        (lambda m: edit_json(m / "config.json", hidden_size=None), "hidden_size"),
        (lambda m: edit_json(m / "config.json", model_type=None), "model_type"),
        (lambda m: (m / "model.safetensors").rename(m / "pytorch_model.bin"), "no model.safetensors"),
        (lambda m: os.truncate(m / "model.safetensors", 20000), "cut short"),
        (lambda m: os.truncate(m / "config.json", 20), "cut short"),
        (lambda m: os.truncate(m / "tokenizer.json", 20), "damaged"),
    ],
)
def test_unusable_models(scprg_py, llama_py, encoder, chat_model, story, tmp_path, fault, message):
    for model, name in [(encoder, "a"), (chat_model, "b")]:
        fault(shutil.copytree(model, tmp_path / name))
    assert message in scprg_py.refuses("--dataset", "sample", "--model", "a")
    assert message in llama_py.refuses("--probe", story, "--model", "b")


def test_a_model_with_no_chat_template(llama_py, chat_model, story, tmp_path):
    edit_json(shutil.copytree(chat_model, tmp_path / "base") / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in llama_py.refuses("--probe", story, "--model", "base")


@pytest.mark.parametrize("turn", ["{{ raise_exception('System role not supported') }}", ""])
def test_a_template_with_no_system_turn(llama_py, chat_model, story, tmp_path, turn):
    template = "{% for m in messages %}{% if m.role == 'system' %}TURN{% else %}{{ m.content }}{% endif %}"
    template += "{% endfor %}"
    (shutil.copytree(chat_model, tmp_path / "model") / "chat_template.jinja").write_text(
        template.replace("TURN", turn)
    )
    assert "prompts without one" in llama_py.refuses("--probe", story, "--model", "model")


def test_a_tokenizer_larger_than_the_word_table(scprg_py, llama_py, bert_py, encoder, chat_model, tmp_path):
    for make, whole, name in [(tiny_encoder, encoder, "a"), (tiny_llama, chat_model, "b")]:
        make(shutil.copytree(whole, tmp_path / name))
    assert "word table" in scprg_py.refuses("--dataset", "sample", "--model", "a")
    assert "word table" in bert_py.refuses("--attention", "Hello", "--model", "a")
    assert "word table" in llama_py.refuses("--prompt", "Hello", "--model", "b")


@pytest.fixture
def hub_is_down(monkeypatch):
    """Gives the cache, file name -> path, and the files that the hub was asked for."""
    cached, asked = {}, []

    def unreachable(_, file):
        asked.append(file)
        raise TimeoutError

    monkeypatch.setattr(llama.hub, "try_to_load_from_cache", lambda _, file: cached.get(file))
    monkeypatch.setattr(llama.hub, "hf_hub_download", unreachable)
    return cached, asked


def test_a_cache_filled_by_another_tool_needs_no_request(llama_py, bert_py, encoder, chat_model, hub_is_down):
    cached, asked = hub_is_down
    for command, folder, *args in [
        (bert_py, encoder, "--attention"),
        (llama_py, chat_model, "--max-tokens", 1, "--prompt"),
    ]:
        cached.update({path.name: str(path) for path in folder.iterdir()})
        assert command(*args, "Hi", "--model", "some/model") and not asked


def test_what_did_not_download_is_not_called_missing(chat_model, tmp_path, hub_is_down):
    edit_json(shutil.copytree(chat_model, tmp_path / "a") / "tokenizer_config.json", chat_template=None)
    hub_is_down[0].update({path.name: str(path) for path in (tmp_path / "a").glob("*.json")})
    tokenizer = llama.Tokenizer("some/model")
    for load in (llama.weight_files, bert.weight_files, lambda _: tokenizer.template):
        with pytest.raises(ConnectionError, match="Check the network"):
            load("some/model")


@contextlib.contextmanager
def local_hub(handler, cache):
    """The environment for a local hub. Its timeout is its own, since a huge inherited one overflows."""
    with serving(handler) as address:
        yield {"HF_ENDPOINT": address, "HF_HOME": str(cache), "HF_HUB_ETAG_TIMEOUT": "10"}


def test_gated_misspelt_and_unreachable_models(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.end_headers()

    with local_hub(Hub, tmp_path) as hub:
        for name, offline, message in [
            ("some/gated", "0", b"is gated. To use it, ask for access at https://huggingface.co/some"),
            ("some/misspelt", "0", b"no public model. Check the spelling"),
            (SMOL, "1", b"network"),
        ]:
            done = python(ROOT / "llama.py", "--prompt", "Hi", "--model", name, HF_HUB_OFFLINE=offline, **hub)
            assert done.returncode == 2 and message in done.stderr and b"Traceback" not in done.stderr


def test_a_mirror_that_answers_a_plain_404_for_the_files_that_a_model_lacks(encoder, chat_model, tmp_path):
    class Mirror(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str((encoder if "/bert/" in path else chat_model) / Path(path).name)

        def end_headers(self):
            if Path(self.translate_path(self.path)).exists():
                self.send_header("X-Repo-Commit", "0" * 40)
                self.send_header("ETag", self.path.encode().hex())
            super().end_headers()

    with local_hub(Mirror, tmp_path) as hub:
        for name in ("bert", "llama"):
            options = ["--attention", "Hi", "--model", f"some/{name}", "--out", tmp_path / name]
            done = python(ROOT / f"{name}.py", *options, HF_HUB_OFFLINE="0", **hub)
            assert done.returncode == 0 and (tmp_path / name / "attention.html").is_file(), done.stderr


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_missing_device(llama_py, device):
    assert f"device {device} cannot be used" in llama_py.refuses("--prompt", "Hi", "--device", device)


@pytest.mark.parametrize("cause", ["no kernel image is available", "CUDA out of memory"])
def test_an_unusable_gpu_gives_its_cause(monkeypatch, capsys, cause):
    def ones(size, device):
        raise RuntimeError(f"{cause}\nand much more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert hardware.choose()[0].type == "cpu" and f"({cause}). Using the CPU" in capsys.readouterr().err
    with pytest.raises(ValueError, match=cause):
        hardware.choose("cuda")


def test_a_gpu_that_fills_up_is_not_blamed_on_the_run(scprg_py, monkeypatch, stored):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, "to", full)
    assert "out of memory" in scprg_py.refuses("--checkpoint", stored / "run", "--text", "Hi")


def test_bfloat16_only_where_the_processor_has_it(monkeypatch):
    for features, dtype in [
        ({"avx2": True}, torch.float32),
        *(({key: True}, torch.bfloat16) for key in ("avx512_bf16", "bf16", "sve_bf16")),
    ]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", features.copy)
        assert hardware.choose("cpu")[1] == dtype


def test_options_that_would_be_ignored_or_make_no_sense(scprg_py, llama_py, story, tmp_path):
    assert "--temperature does not go with" in llama_py.refuses("--probe", story, "--temperature", 1)
    assert "Cannot write" in llama_py.refuses("--probe", story, "--out", story / "out")
    assert "needs --checkpoint" in scprg_py.refuses("--text", "Hi")
    assert "between 1 and" in scprg_py.refuses("--dataset", "sample", "--epochs", 0)
    assert "not a run folder" in scprg_py.refuses("--checkpoint", tmp_path, "--text", "Hi")
    write_lines(tmp_path / "own/train.jsonl", [{}])
    assert "'doc_key' is missing" in scprg_py.refuses("--dataset", "own")
    assert "no preset fast" in scprg_py.refuses("--dataset", "sample", "--preset", "fast")


def test_the_readmes_story_is_a_bundled_one():
    assert (ROOT / "story.txt").read_bytes() == (files.SAMPLES / "stories/story.txt").read_bytes()


def test_running_out_of_memory_is_a_message(llama_py, chat_model, monkeypatch):
    monkeypatch.setattr("llama.Llama.from_pretrained", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in llama_py.refuses("--prompt", "Hi", "--model", chat_model)
