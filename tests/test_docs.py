"""The docs' code runs, and prints what they say. An "output" block must match; a "text" block may vary."""

import re
import shutil

import jupytext
import nbclient
import pytest
from conftest import ROOT

import data
from eventlens.extract import labels

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALKS = sorted(ROOT.glob("docs/*-walkthrough.md"))


def blocks(page, kind):
    pattern = rf"```{kind}\n(.*?)```\n(?:```output\n(.*?)```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in WALKS],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, sample_run, capsys):
    shutil.copytree(sample_run, "runs/sample-quick")
    names = {}
    for code, output in blocks(page, "python"):
        capsys.readouterr()
        exec(code, names)
        assert not output or capsys.readouterr().out == output


@pytest.mark.parametrize("page", WALKS, ids=lambda page: page.name)
def test_a_walk_through_runs_as_a_notebook(page, sample_run):
    shutil.copytree(sample_run, "runs/sample-quick")
    notebook = nbclient.execute(jupytext.read(page), cwd=".", kernel_name="python3")
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell, (_, output) in zip(cells, blocks(page, "python"), strict=True):
        assert not output or "".join(o.text for o in cell.outputs if o.get("name") == "stdout") == output
    assert any("image/svg+xml" in o.get("data", {}) for cell in cells for o in cell.outputs)


def test_the_examples_of_each_format_say_the_same():
    for line, _ in blocks(ROOT / "docs/data.md", "json")[:3]:
        [document] = labels.parse(line, "docs")
        assert document.events[0].arguments == (data.Argument((0, 2), "Traveller"),)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page, scprg_py, llama_py, bert_py):
    text = page.read_text("utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    helps = {
        "scprg": scprg_py.text("--help"),
        "llama": llama_py.text("--help"),
        "bert": bert_py.text("--help"),
    }
    for command, rest in re.findall(r"(scprg|llama|bert)\.py (--[^`\n]*)", text):
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", helps[command]))


def test_every_equation_can_be_found_by_its_number():
    for sources, count in [
        ([ROOT / "scprg.py"], 11),
        ([ROOT / "llama.py", *ROOT.glob("eventlens/probe/*.py")], 3),
    ]:
        text = "".join(path.read_text("utf-8") for path in sources)
        assert set(re.findall(r"Eq\. (\d+)", text)) == {str(number + 1) for number in range(count)}
