"""The docs' code runs, and prints what they say. An "output" block must match; a "text" block may vary."""

import re
import shutil

import pytest
from conftest import ROOT

import data
from eventlens.extract import cli as extract_cli
from eventlens.probe import cli as probe_cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, kind):
    pattern = rf"```{kind}\n(.*?)```\n(?:```output\n(.*?)```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_code_runs(page, sample_run, capsys):
    shutil.copytree(sample_run, "runs/sample-quick")
    names = {}
    for code, output in blocks(page, "python"):
        capsys.readouterr()
        exec(code, names)
        assert not output or capsys.readouterr().out == output


def test_the_examples_of_both_formats_say_the_same():
    lines = [code for code, _ in blocks(ROOT / "docs/data.md", "json")]
    rams, wiki = (next(data.documents([line], "docs")).events[0] for line in lines[:2])
    assert rams.arguments == wiki.arguments == (data.Argument((0, 2), "Traveller"),)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = page.read_text("utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    helps = {"scprg": extract_cli.make_parser().format_help(), "llama": probe_cli.make_parser().format_help()}
    for command, rest in re.findall(r"(scprg|llama)\.py (--[^`\n]*)", text):
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", helps[command]))


def test_every_equation_can_be_found_by_its_number():
    for sources, count in [
        ([ROOT / "scprg.py"], 11),
        ([ROOT / "llama.py", *ROOT.glob("eventlens/probe/*.py")], 3),
    ]:
        text = "".join(path.read_text("utf-8") for path in sources)
        assert set(re.findall(r"Eq\. (\d+)", text)) == {str(number + 1) for number in range(count)}
