"""What holds for both commands: the project's layout, and mistakes about models, devices and options."""

import ast
import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from conftest import ROOT, SMOL, edit_json, write_lines

import llama
from eventlens import files, hardware

OURS = {"bert", "llama", "scprg", "data", "stats", "pos_tags", "eventlens"}
MAY_IMPORT = {"scprg": {"bert"}, "pos_tags": {"pos_tags"}, "eventlens": OURS}


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, env=os.environ | environment
    )


@pytest.mark.parametrize("name", sorted(OURS))
def test_imports_point_one_way(name):
    for path in [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py")]:
        body = [
            n
            for n in ast.parse(path.read_bytes()).body
            if "__main__" not in ast.unparse(getattr(n, "test", []))
        ]
        nodes = [node for top in body for node in ast.walk(top)]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [
            node.module or name for node in nodes if isinstance(node, ast.ImportFrom) and not node.level
        ]
        imported = {each.split(".")[0] for each in names}
        assert imported & OURS <= MAY_IMPORT.get(name, set()), path
        assert not imported & {"transformers", "scipy", "pandas", "matplotlib", "pickle"}, path


def test_three_files_work_alone(tmp_path, encoder, chat_model):
    for name in ("bert.py", "llama.py", "stats.py"):
        shutil.copy(ROOT / name, tmp_path)
    code = f"""import bert, llama, stats, torch
ids = torch.tensor([[5, 6]])
print(*bert.Bert.from_pretrained({str(encoder)!r})(ids).hidden.shape)
print(*llama.Llama.from_pretrained({str(chat_model)!r})(ids).logits.shape)
print(stats.wilcoxon([1, 2], [0, 0]).pvalue)
print(bert.__file__)"""
    printed = python("-c", code, PYTHONPATH="").stdout.decode().splitlines()
    assert printed == ["1 2 32", "1 2 49152", "0.5", str(tmp_path / "bert.py")]


def test_quick_tasks_do_not_import_torch(llama_py, chat_model, story, sample_run):
    llama_py("--probe", story, "--model", chat_model, "--out", "out")
    for script, *args in [
        ("scprg.py", "--help"),
        ("llama.py", "--help"),
        ("llama.py", "--analyse", "out"),
        ("scprg.py", "--dataset", "sample", "--score", sample_run / "dev.predictions.jsonl"),
    ]:
        done = python("-X", "importtime", ROOT / script, *args)
        assert done.returncode == 0 and b" eventlens" in done.stderr and b" torch" not in done.stderr


def test_a_cached_model_works_offline_on_an_ascii_console(story):
    story.write_text("Zoë saw 雨.", encoding="utf-8")
    assert python(ROOT / "llama.py", "--segment", story).returncode == 0  # fills the cache
    done = python(ROOT / "llama.py", "--segment", story, HF_HUB_OFFLINE="1", PYTHONIOENCODING="ascii")
    assert b"Zo\\xeb saw \\u96e8." in done.stdout


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda m: edit_json(m / "config.json", model_type="gpt2"), "gpt2"),
        (lambda m: edit_json(m / "config.json", quantization_config={"bits": 4}), "quantised"),
        (lambda m: edit_json(m / "config.json", hidden_size=None), "hidden_size"),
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


@pytest.mark.parametrize("cached", [["tokenizer.json"], ["tokenizer.json", "tokenizer_config.json"]])
def test_a_template_that_did_not_download_is_not_called_missing(chat_model, tmp_path, monkeypatch, cached):
    def unreachable(*_):
        raise TimeoutError

    folder = shutil.copytree(chat_model, tmp_path / "cached")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    paths = {file: str(folder / file) for file in cached}
    monkeypatch.setattr(llama.hub, "try_to_load_from_cache", lambda _, file: paths.get(file))
    monkeypatch.setattr(llama.hub, "hf_hub_download", unreachable)
    with pytest.raises(ConnectionError, match="Check the network"):
        llama.Tokenizer("some/model").chat([{"role": "user", "content": "Hi"}])


def test_gated_misspelt_and_unreachable_models(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        for name, offline, message in [
            ("some/gated", "0", b"is gated. To use it, ask for access at https://huggingface.co/some"),
            ("some/misspelt", "0", b"no public model. Check the spelling"),
            (SMOL, "1", b"network"),
        ]:
            done = python(ROOT / "llama.py", "--prompt", "Hi", "--model", name, HF_HUB_OFFLINE=offline, **hub)
            assert done.returncode == 2 and message in done.stderr and b"Traceback" not in done.stderr
        server.shutdown()


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_missing_device(llama_py, device):
    assert f"no device {device}" in llama_py.refuses("--prompt", "Hi", "--device", device)


def test_bfloat16_only_where_the_processor_has_it(monkeypatch):
    for features, dtype in [({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", features.copy)
        assert hardware.choose("cpu")[1] == dtype


def test_options_that_would_be_ignored_or_make_no_sense(scprg_py, llama_py, story, tmp_path):
    assert "--temperature does not go with" in llama_py.refuses("--probe", story, "--temperature", 1)
    assert "Cannot write" in llama_py.refuses("--probe", story, "--out", story / "out")
    assert "needs --checkpoint" in scprg_py.refuses("--text", "Hi")
    assert "between 1 and" in scprg_py.refuses("--dataset", "sample", "--epochs", 0)
    assert "not a run folder" in scprg_py.refuses("--checkpoint", tmp_path, "--text", "Hi")
    write_lines(tmp_path / "own/train.jsonl", [{}])
    assert "no dev.jsonl" in scprg_py.refuses("--dataset", "own")


def test_the_readmes_story_is_a_bundled_one():
    assert (ROOT / "story.txt").read_bytes() == (files.SAMPLES / "stories/story.txt").read_bytes()


def test_running_out_of_memory_is_a_message(llama_py, chat_model, monkeypatch):
    monkeypatch.setattr("llama.Llama.from_pretrained", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in llama_py.refuses("--prompt", "Hi", "--model", chat_model)
