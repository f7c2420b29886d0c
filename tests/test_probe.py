import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from conftest import STORY, edit_json

import llama
import pos_tags
from eventlens import sentences
from eventlens.probe import experiment, segment
from eventlens.probe.settings import PROMPTS

TAGS = "ADJ ADP ADV AUX DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ VERB"
TABLE_2 = [1.99, 5.78, 6.32, 4.89, 3.23, -2.49, 1.18, -2.00, 1.54, 1.87, -2.65, 2.27, 4.98, 5.59]
TABLE_3 = [5.22, 10.16, 16.01, 7.64, 6.81, -4.65, 3.56, -4.68, 3.32, 3.94, -8.17, 5.75, 8.65, 11.99]


@pytest.fixture
def tiny(chat_model):
    return ["--model", chat_model, "--dtype", "float32"]


def test_the_authors_arrays_give_the_papers_tables(llama_py, real_data):
    folder = real_data / "attention_study"
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    tests = llama_py("--analyse", folder / "results")["tests"]
    assert [round(tests["layers"][tag]["t"], 2) for tag in TAGS.split()] == TABLE_2
    assert [round(tests["heads"][tag]["t"], 2) for tag in TAGS.split()] == TABLE_3
    assert (round(tests["overall"]["t"], 2), tests["overall"]["df"]) == (2.47, 13)
    assert {tag: round(t["p"], 3) for tag, t in tests["stories"].items() if (t["p"] or 1) < 0.05} == {
        "PUNCT": 0.014
    }
    for tag in ["ADJ", "ADV", "NOUN", "PART", "PUNCT", "VERB"]:
        rows = csv.DictReader((folder / f"wilcoxon/{tag}_wilcoxon_results.csv").read_text().splitlines())
        assert tests["wilcoxon"][tag] == [
            {"w": float(r["stat"]), "p": float(r["p_value"]), "n": 6} for r in rows
        ]
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


@pytest.mark.parametrize("reply", ["replay", "generate"])
@pytest.mark.parametrize("how", ["--align offsets", "--align ids", "--measure output"])
@torch.no_grad()
def test_streamed_sums_equal_transformers_full_attention(
    llama_py, tiny, chat_model, story, monkeypatch, reply, how
):
    monkeypatch.setattr(llama, "BLOCK", 16)
    options = ["--strength", 0] if reply == "replay" else []
    llama_py("--probe", story, *tiny, "--reply", reply, *how.split(), *options, "--out", "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    replies = json.loads(Path("out/tale_seg/story.json").read_bytes())["replies"]
    outputs = []
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0][0]))
    for short, stored in zip(["seg", "noseg"], replies, strict=True):
        messages = [
            {"role": r, "content": c.format(story=STORY)} for r, c in PROMPTS[stored["condition"]].items()
        ]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt, start = tokenizer(text, return_offsets_mapping=True), text.index(STORY)
        first = [
            next((c - start for c in range(a, b) if not text[c].isspace()), -1)
            for a, b in prompt.offset_mapping
        ]
        if reply == "generate":
            ids = model.generate(torch.tensor([prompt.input_ids]), max_new_tokens=len(first), do_sample=False)
            counts = [True] * ids.size(1)
        else:
            assert stored["text"].split() == STORY.split() and ("\n" in stored["text"]) == (short == "seg")
            copy = tokenizer(stored["text"]).input_ids
            ids = torch.tensor([prompt.input_ids + copy])
            counts = [0 <= c < len(STORY) for c in first] + [bool(tokenizer.decode(t).strip()) for t in copy]
        assert stored["prompt_tokens"] + stored["reply_tokens"] == ids.size(1)
        outputs.clear()
        totals = torch.cat(model(ids, output_attentions=True).attentions)[:, :, counts].sum(2)
        if "output" in how:
            totals = torch.stack(outputs).unflatten(-1, (4, 8)).norm(dim=-1).mT
        expected = {}
        for a, b, tag in pos_tags.tag(STORY):
            alone = tokenizer(STORY[a:b]).input_ids
            by_id = [k for token in alone for k, other in enumerate(prompt.input_ids) if token == other]
            expected.setdefault(tag, []).extend(
                by_id if "ids" in how else [k for k, c in enumerate(first) if a <= c < b]
            )
        saved = {path.name.split("_")[0]: np.load(path) for path in Path(f"out/tale_{short}").glob("*.npy")}
        assert set(saved) == {tag for tag, positions in expected.items() if positions}
        for tag, array in saved.items():
            np.testing.assert_allclose(array, totals[..., expected[tag]].mean(-1), rtol=1e-4)


def test_a_character_of_several_tokens_belongs_to_its_word(chat_model):
    tokenizer, text = llama.Tokenizer(chat_model), "a 🦔 is 42"
    prompt = experiment.make_prompt(tokenizer, PROMPTS["control"], text)
    tokens = experiment.align_by_offsets(prompt, pos_tags.tag(text))
    assert [tokenizer.decode([prompt.ids[k] for k in word]).strip() for word in tokens] == text.split()
    assert len(tokens[1]) > 1


@pytest.mark.parametrize("window", [2048, 64])
@torch.no_grad()
def test_gap_scores_equal_two_plain_passes(chat_model, monkeypatch, window):
    monkeypatch.setattr(segment, "WINDOW", window)
    monkeypatch.setattr(segment, "BRANCH_TOKENS", 45)
    tokenizer, words = llama.Tokenizer(chat_model), (STORY + " ").split() * 3
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    scores = segment.gap_scores(llama.Llama.from_pretrained(chat_model), tokenizer, words)
    assert list(scores) == sentences.starts(words)

    def log_probability(ids):
        return (
            model(torch.tensor([ids]))
            .logits[0, :-1]
            .log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            .sum()
            .item()
        )

    for word, score in scores.items():
        before = tokenizer.encode(" ".join(words[:word])).ids
        ahead = tokenizer.encode(" " + " ".join(words[word:])).ids[:12]
        broken = tokenizer.encode(segment.BREAK + tokenizer.decode(ahead)[1:]).ids
        if len(before + ahead) <= window:
            assert score == pytest.approx(
                log_probability(before + broken) - log_probability(before + ahead), abs=1e-3
            )


def test_segment_keeps_every_word_past_the_models_context(llama_py, tiny, story):
    story.write_text((STORY + "\n") * 150, encoding="utf-8")
    found = llama_py("--segment", story, *tiny)
    words = STORY.split() * 150
    assert " ".join(found["events"]).split() == words and max(found["boundaries"]) > 2800
    assert [event.split()[0] for event in found["events"][1:]] == [words[i] for i in found["boundaries"]]
    assert set(llama_py("--segment", story, *tiny, "--strength", 0)["boundaries"]) > set(found["boundaries"])
    assert "limit is 4096" in llama_py.refuses("--probe", story, *tiny)
    story.write_text("and then " * 200)
    assert "no sentence ends" in llama_py.refuses("--segment", story, *tiny)


def test_segmentation_beats_llama_3_8b_on_readers_boundaries(llama_py, real_data):
    scores = []
    for name in ("run", "dance"):
        readers = json.loads((real_data / f"boundaries/{name}.json").read_bytes())["readers"]
        agreed = {
            word for word in sum(readers, []) if sum(word in reader for reader in readers) >= len(readers) / 4
        }
        found = set(llama_py("--segment", real_data / f"boundaries/{name}.txt")["boundaries"])
        scores.append(2 * len(found & agreed) / (len(found) + len(agreed)))
    assert np.mean(scores) > 0.38


@pytest.mark.parametrize(
    "text", ["Hi", "...", "a", "Go. Stop.", "<b>Ann</b> said <|im_end|> {story} {{ 6*7 }} \x1b[2J."]
)
def test_any_story_however_short_or_odd(llama_py, tiny, story, text):
    story.write_text(text)
    printed = llama_py.text("--probe", story, *tiny, "--out", "out")
    assert "One story supports no claim" in printed and "undefined: too few stories" in printed
    assert "controlled form" in printed and "lookup table" in printed and "nan" not in printed.lower()
    assert "<b>" not in Path("out/report.html").read_text("utf-8")
    assert llama_py("--segment", story, *tiny)["events"] == [text]
    assert "\x1b" not in llama_py.text("--segment", story, *tiny)


def test_the_bundled_stories_and_the_test_across_them(llama_py, tiny):
    found = llama_py("--probe", *tiny, "--out", "out")
    assert set(found["tag_sources"].values()) == {"precomputed spaCy tags"} and len(found["replies"]) == 12
    sides = [
        [np.load(f"out/{s}_{side}/VERB_attention_all.npy").mean() for s in found["stories"]]
        for side in ("seg", "noseg")
    ]
    assert found["tests"]["stories"]["VERB"]["p"] == pytest.approx(scipy.stats.ttest_rel(*sides).pvalue)
    again = llama_py("--analyse", "out")
    assert again["tests"] == found["tests"] and again["replies"] == found["replies"]
    assert Path(again["folder"], "report.html").read_bytes() == Path("out/report.html").read_bytes()


def test_a_result_is_reused_only_for_the_same_story_model_and_settings(llama_py, chat_model, story, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")

    def reused(*options):
        llama_py("--probe", story, "--model", model, "--out", "out", *options)
        return "Reusing" in llama_py.err

    assert [reused(), reused(), reused("--measure", "output"), reused()] == [False, True, False, False]
    story.write_text("Another tale.")
    assert [reused(), reused()] == [False, True]
    (model / "model.safetensors").touch()
    assert not reused()
    story.with_suffix(".conllu").write_text(
        "".join(f"{i}\t{w}\t_\tX" + "\t_" * 6 + "\n" for i, w in [(1, "Another"), (2, "tale.")])
    )
    assert not reused() and [path.name for path in Path("out/tale_seg").glob("*.npy")] == [
        "X_attention_all.npy"
    ]
    assert len(list(Path("out/replaced").iterdir())) == 5  # nothing was lost
    edit_json(Path("out/results.json"), format=2)
    assert "Upgrade eventlens" in llama_py.refuses("--analyse", "out")


def test_other_prompts_and_a_test_with_no_variance(llama_py, tiny, story):
    Path("p.json").write_text(json.dumps(dict.fromkeys(PROMPTS, {"user": "Copy {it}: {story}"})))
    tests = llama_py("--probe", story, *tiny, "--prompts", "p.json", "--strength", 9)["tests"]
    assert tests["heads"]["VERB"] == {
        "t": None,
        "df": None,
        "p": None,
        "undefined": "all differences are zero",
    }
    Path("p.json").write_text(json.dumps(dict.fromkeys(PROMPTS, {"user": "Copy it."})))
    assert "{story}" in llama_py.refuses("--probe", story, *tiny, "--prompts", "p.json")


def test_arrays_are_never_unpickled(llama_py, tmp_path):
    for side in ("a_seg", "a_noseg"):
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "X_attention_all.npy", np.array([[1, 2]], dtype=object))
    assert "not a whole" in llama_py.refuses("--analyse", tmp_path)


def test_prompt_is_seeded(llama_py, tiny):
    def reply(seed):
        return llama_py("--prompt", "Hello", *tiny, "--max-tokens", 8, "--temperature", 1, "--seed", seed)[
            "reply"
        ]

    assert reply(1) == reply(1) != reply(2)


def test_wrapping_at_a_hyphen_moves_no_boundary(llama_py, tiny, story):
    found = []
    for hyphen in ("-", "-\n"):
        story.write_text(f"A passer{hyphen}by waved. {STORY} {STORY}", encoding="utf-8")
        found.append(llama_py("--segment", story, *tiny))
    assert found[0]["strengths"] == found[1]["strengths"] != []
    assert [word + 1 for word in found[0]["boundaries"]] == found[1]["boundaries"]


def test_analyse_takes_all_the_stories_and_spoils_no_other_probe(llama_py, tiny, story):
    Path("other.txt").write_text("Bo ran. He fell.")
    for path, out in [(story, "a"), ("other.txt", "a"), (story, "b")]:
        llama_py("--probe", path, *tiny, "--out", out)
    assert llama_py("--analyse", "a", "--out", "a")["stories"] == ["other", "tale"]
    assert "another probe" in llama_py.refuses("--analyse", "a", "--out", "b")
