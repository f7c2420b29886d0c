import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tokenizers
import torch
import transformers
from conftest import SMOL, STORY

import llama
from eventlens import sentences
from eventlens.probe import segment


@pytest.fixture
def tiny(chat_model):
    return ["--model", chat_model]


@pytest.mark.parametrize(("folder", "window"), [("chat_model", 2048), ("chat_model", 64), ("llama_3", 64)])
@torch.no_grad()
def test_both_scores_equal_plain_passes_in_every_window(request, monkeypatch, folder, window):
    monkeypatch.setattr(segment, "WINDOW", window)
    monkeypatch.setattr(segment, "BRANCH_GAPS", 3)
    monkeypatch.setattr(llama, "BLOCK", 16)
    folder, words = request.getfixturevalue(folder), STORY.split() * 3
    tokenizer, ours = llama.Tokenizer(folder), llama.Llama.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    gaps = segment.measure(ours, tokenizer, words, sentences.starts(words))
    ids, offset = tokenizer.encode(" ".join(words)).ids, 0
    edges = [0, *(len(tokenizer.encode(" ".join(words[:word])).ids) for word in gaps.words), len(ids)]

    def log_probability(ids):
        each = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        return each[range(len(ids) - 1), ids[1:]].sum().item()

    for gap, (word, at, end) in enumerate(zip(gaps.words, edges[1:], edges[2:], strict=False)):
        broken = tokenizer.encode(" ".join(words[:word]) + "\n" + tokenizer.decode(ids[at : at + 12])[1:]).ids
        if max(end, min(at + 12, len(ids))) > offset + window:  # a new window, with a quarter of context
            offset = next(i for i, token in enumerate(broken) if token != ids[i]) - window // 4
        expected = log_probability(broken[offset:]) - log_probability(ids[offset : at + 12])
        assert gaps.look_ahead[gap] == pytest.approx(expected, abs=1e-3)
        weights = torch.cat(model(torch.tensor([ids[offset:end]]), output_attentions=True).attentions)
        given = weights[:, :, at - offset :].sum(2)
        share = given[..., max(1, edges[max(0, gap - 2)] - offset) : at - offset].sum(-1) / given[
            ..., 1:
        ].sum(-1)
        np.testing.assert_allclose(gaps.look_back[..., gap], share.log(), atol=1e-4)
    assert (offset > 0) == (window == 64)


def test_a_tokenizer_that_puts_a_space_before_any_text():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    backend.train_from_iterator(["Ann ran. Bo sat.\n"], tokenizers.trainers.BpeTrainer(vocab_size=1))
    backend.save("tokenizer.json")
    tokenizer, text = llama.Tokenizer("."), "Ann ran. Bo sat."
    story = tokenizer.encode(text)
    branch = segment.branch(tokenizer, text, [end for _, end in story.offsets], 4, 8)
    assert story.ids[: branch.fork] + branch.ids == tokenizer.encode("Ann ran.\nBo sat.").ids


def test_every_word_is_kept_past_the_models_context(llama_py, tiny, story):
    story.write_text((STORY + "\n") * 150, encoding="utf-8")
    found, words = llama_py("--segment", story, *tiny), STORY.split() * 150
    assert " ".join(found["events"]).split() == words and max(found["boundaries"]) > 2800
    assert [event.split()[0] for event in found["events"][1:]] == [words[i] for i in found["boundaries"]]
    assert set(llama_py("--segment", story, *tiny, "--strength", 0)["boundaries"]) > set(found["boundaries"])
    assert "limit is 4096" in llama_py.refuses("--probe", story, *tiny)
    story.write_text("and then we went on\n" * 15)
    assert "no sentence ends" in llama_py.refuses("--segment", story, *tiny)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A passer-\nby waved. Ed ran. He fell. It rained.", [4, 6, 8]),
        ("A passer-by waved.[1] Ed ran.[2] He fell.[3] It rained.", [3, 5, 7]),
        ("A passer-by waved.Ed ran.He fell.It rained.", [2, 3, 4]),
        ("A passer-by waved\nEd ran\nHe fell\nIt rained", [3, 5, 7]),
        ("- A passer-by waved\n- Ed ran\n- He fell\n- It rained", [4, 7, 10]),
    ],
)
def test_a_story_as_it_is_pasted_has_the_strengths_of_the_clean_one(llama_py, tiny, story, text, words):
    story.write_text("A passer-by waved. Ed ran. He fell. It rained.")
    clean = llama_py("--segment", story, *tiny)["gaps"]
    story.write_text(text)
    found = llama_py("--segment", story, *tiny)
    assert found["gaps"] == [gap | {"word": word} for gap, word in zip(clean, words, strict=True)]
    assert "".join("".join(found["events"]).split()) == "".join(text.split())


def test_bfloat16_gives_the_strengths_of_float32(llama_py, story):
    exact, rough = (
        llama_py("--segment", story, "--model", SMOL, "--dtype", d) for d in ("float32", "bfloat16")
    )
    assert [gap["strength"] for gap in rough["gaps"]] == pytest.approx(
        [g["strength"] for g in exact["gaps"]], abs=1e-4
    )


@pytest.mark.parametrize("header", ["story,reader,word", "\ufeffMarks\n\nStory;Reader;Word"])
def test_agreement_counted_by_hand(llama_py, tiny, story, header):
    rows = "\ntale,a,4\ntale,a,7\ntale.txt,b,4\nTale,c,18\ntale,d,4\ntale,e,4\ntale,e,18\nother,a,999\n"
    Path("m.csv").write_text(header + (rows.replace(",", ";") if ";" in header else rows), encoding="utf-8")
    found = llama_py("--segment", story, *tiny, "--marks", "m.csv", "--out", "out")
    words, strengths = zip(*(gap.values() for gap in found["gaps"]), strict=True)
    agreement, ours = found["agreement"], set(found["boundaries"])
    assert words == (4, 7, 16, 18) and np.shape(found["heads"]) == (3, 4)
    assert agreement["r"] == pytest.approx(scipy.stats.pearsonr(strengths, [4, 1, 0, 2]).statistic)
    assert agreement["f1"] == 2 * len(ours & {4, 18}) / (len(ours) + 2)
    assert agreement["chance"]["f1"] == pytest.approx(2 / 3)
    assert agreement["reader"]["f1"] == pytest.approx((0.5 + 0.5 + 0.5 + 0.5 + 0.8) / 5)
    table = list(csv.DictReader(Path("out/gaps.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["readers"], row["sentence"]) for row in table][::3] == [
        ("0.8", "She didn’t eat."),
        ("0.4", "Night fell slowly."),
    ]
    assert Path("out/report.html").read_text("utf-8").count("<svg") == 3
    assert "already holds" in llama_py.refuses("--segment", story, *tiny, "--out", "out")


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ("a,b\n1,2", "needs the columns"),
        ("story,reader,word\ntale,a,99", "line 2"),
        ("story,reader,word\nx,a,1", "no marks for tale"),
    ],
)
def test_mistakes_in_marks(llama_py, tiny, story, marks, message):
    Path("m.csv").write_text(marks)
    assert message in llama_py.refuses("--segment", story, *tiny, "--marks", "m.csv")


def test_paragraph_breaks_stand_in_for_readers_and_are_never_seen(llama_py, tiny, story):
    Path("<b>.txt").write_text("Ed ran. He fell.\n\nAl <b>sang</b>. He left.")
    Path("flat.txt").write_text("Ed ran. He fell. Al <b>sang</b>. He left.")
    found = llama_py("--segment", "<b>.txt", story, *tiny, "--out", "out")
    assert found["stories"]["<b>"]["gaps"] == llama_py("--segment", "flat.txt", *tiny)["gaps"]
    assert "agreement" not in found and found["paragraphs"]["chance"]["f1"] == 0.5
    page = Path("out/report.html").read_text("utf-8")
    assert "stand in for readers" in page and "<b>" not in page


def test_the_small_model_agrees_with_readers_better_than_one_of_them(llama_py, real_data):
    folder = real_data("script_priming")
    stories = sorted(folder.glob("stories/*"))[1::2]
    found = llama_py("--segment", *stories, "--marks", folder / "marks.csv", "--model", SMOL)
    assert found["agreement"]["r"] > found["agreement"]["reader"]["r"] > 0.3
    assert np.mean(found["heads"][15:23]) > 0.2 + np.mean(found["heads"][:10])
