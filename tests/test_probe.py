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
from eventlens.probe import experiment
from eventlens.probe.settings import CONDITIONS, NEUTRAL, PROMPTS, WORDINGS, Settings

TAGS = "ADJ ADP ADV AUX DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ VERB"
TABLE_2 = [1.99, 5.78, 6.32, 4.89, 3.23, -2.49, 1.18, -2.00, 1.54, 1.87, -2.65, 2.27, 4.98, 5.59]
TABLE_3 = [5.22, 10.16, 16.01, 7.64, 6.81, -4.65, 3.56, -4.68, 3.32, 3.94, -8.17, 5.75, 8.65, 11.99]


@pytest.fixture
def tiny(chat_model):
    return ["--model", chat_model, "--dtype", "float32"]


def test_the_authors_arrays_give_the_papers_tables(llama_py, real_data):
    folder = real_data("attention_study")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    tests = llama_py("--analyse", folder / "results")["tests"]
    assert not tests["claims"] and "One pair of prompts" in tests["no_claim"]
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
    own = [
        [np.load(f"out/{s}_{side}/own/VERB_attention_all.npy").mean() for s in found["stories"]]
        for side in ("seg", "noseg")
    ]
    rows = csv.DictReader(Path("out/tests.csv").read_text("utf-8-sig").splitlines())
    [row] = [row for row in rows if (row["across"], row["tag"]) == ("wordings", "VERB")]
    assert [float(row["low"]), float(row["high"])] == pytest.approx(
        scipy.stats.ttest_rel(*own).confidence_interval()
    )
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
    edit_json(Path("out/results.json"), format=3)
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


def test_analyse_takes_all_the_stories_and_spoils_no_other_probe(llama_py, tiny, story):
    Path("other.txt").write_text("Bo ran. He fell.")
    for path, out in [(story, "a"), ("other.txt", "a"), (story, "b")]:
        llama_py("--probe", path, *tiny, "--out", out)
    assert llama_py("--analyse", "a", "--out", "a")["stories"] == ["other", "tale"]
    assert "another probe" in llama_py.refuses("--analyse", "a", "--out", "b")


def test_a_renamed_story_counts_once_and_missing_arrays_are_noticed(llama_py, tiny, story):
    for path in (story, shutil.copy(story, "copy.txt")):
        llama_py("--probe", path, *tiny, "--out", "out")
    assert llama_py("--analyse", "out")["stories"] == ["copy"] and "same story" in llama_py.err
    Path("out/tale_noseg/VERB_attention_all.npy").unlink()
    assert "VERB_attention_all.npy is missing" in llama_py.refuses("--analyse", "out")
    assert "VERB" in llama_py("--probe", story, *tiny, "--out", "out")["tests"]["heads"]
    assert "Reusing" not in llama_py.err


def test_a_list_of_pairs_is_dealt_out_and_only_the_wording_differs(llama_py, tiny):
    for name in "abc":
        Path(f"{name}.txt").write_text(f"{name.upper()}l ran. {STORY}", encoding="utf-8")
    Path("p.json").write_text(
        json.dumps([dict.fromkeys(CONDITIONS, {"user": f"{w} {{story}}"}) for w in "AB"])
    )
    tests = llama_py("--probe", ".", *tiny, "--prompts", "p.json")["tests"]
    assert tests["stories"]["VERB"]["n"] == 3 and tests["wordings"]["VERB"]["n"] == 2
    assert tests["wordings"]["VERB"]["undefined"] == "all differences are zero"


def simulated(random, wordings, planted=0.0):
    """Each wording moves every tag in its own way, alike in every story, as in a real model."""
    effect = {text: 0.01 * random.normal(size=8) for pair in wordings for text in map(str, pair.values())}
    results = []
    for number, pair in enumerate(wordings):
        story = 1 + random.random((8, 2, 2))
        sides = {
            c: story * (1 + effect[str(pair[c])] + 0.001 * random.normal(size=8))[:, None, None]
            for c in CONDITIONS
        }
        sides["segmentation"][0] *= 1 + planted
        arrays = {c: dict(zip(pos_tags.TAGS, sides[c], strict=False)) for c in CONDITIONS}
        results.append(experiment.Result(str(number), arrays, arrays, {"wording": pair}))
    return experiment.run_tests(results)


def test_neutral_wordings_make_a_claim_one_time_in_twenty_and_a_planted_effect_is_found():
    random, claims = np.random.default_rng(0), 0
    for _ in range(200):
        pool = [{"user": f"{text} " + "so " * 200} for text in random.permutation(NEUTRAL)]
        claims += bool(
            simulated(random, [dict(zip(CONDITIONS, pool[i::6], strict=True)) for i in range(6)])["claims"]
        )
    assert 3 <= claims <= 18
    assert simulated(random, WORDINGS, 0.05)["claims"] == {"ADJ": "more"}
    assert simulated(random, WORDINGS, -0.05)["claims"] == {"ADJ": "less"}


@pytest.mark.parametrize(
    ("wordings", "reason"),
    [
        (WORDINGS[:1] * 12, "One pair of prompts"),
        ([pair | {"control": WORDINGS[0]["control"]} for pair in WORDINGS], "One pair of prompts"),
        ([pair | {"control": {"user": f"Copy {i}"}} for i, pair in enumerate(WORDINGS)], "length"),
    ],
)
def test_what_a_placebo_would_also_pass_supports_no_claim(wordings, reason):
    tests = simulated(np.random.default_rng(0), wordings, 0.05)
    assert tests["stories"]["ADJ"]["holm"] < 0.05 and not tests["claims"] and reason in tests["no_claim"]


def test_llama_3s_tokens_that_join_a_mark_to_a_word_or_a_break(llama_3, monkeypatch):
    tokenizer, text = llama.Tokenizer(llama_3), "A well-known man ran—but fell. He wept."
    prompt, words = experiment.make_prompt(tokenizer, PROMPTS["control"], text), pos_tags.tag(text)
    tokens = experiment.align_by_offsets(prompt, words)
    placed = {
        tokenizer.decode([prompt.ids[k]]): text[a:b]
        for (a, b, _), own in zip(words, tokens, strict=True)
        for k in own
    }
    assert (placed["-known"], placed["—but"]) == ("known", "but")

    counted, meter, model = [], experiment.Meter, llama.Llama.from_pretrained(llama_3)
    monkeypatch.setattr(experiment, "Meter", lambda *args: counted.append(args[2]) or meter(*args))
    for copy in (text, text.replace(". ", ".\n")):
        _, reply = experiment.run_condition(model, tokenizer, prompt, copy, Settings())
        queries = [
            tokenizer.decode([t])
            for t, counts in zip(reply, counted[-1][len(prompt.ids) :], strict=True)
            if counts
        ]
        assert tokenizer.decode(reply) == copy and not any("\n" in query for query in queries)
    assert sum(counted[0]) == sum(counted[1]) and len(tokenizer.encode(".\n").ids) == 1


def test_the_meter_in_bfloat16(chat_model):
    tokenizer = llama.Tokenizer(chat_model)
    prompt = experiment.make_prompt(tokenizer, PROMPTS["control"], STORY)
    models = [llama.Llama.from_pretrained(chat_model, dtype) for dtype in (torch.float32, torch.bfloat16)]
    exact, rough = (experiment.run_condition(m, tokenizer, prompt, STORY, Settings())[0] for m in models)
    np.testing.assert_allclose(rough, exact, rtol=0.05)
