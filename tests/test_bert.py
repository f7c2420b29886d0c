import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from conftest import MINILM, assert_close, edit_json, tiny_encoder

import bert

REAL = [MINILM, "google-bert/bert-base-uncased", "FacebookAI/roberta-base"]


@torch.no_grad()
def assert_parity(ours, theirs, ids, mask):
    expected = theirs(ids, attention_mask=mask, output_attentions=True)
    out = ours(ids, mask, attention_layers=[-1, 0])
    assert_close(out.hidden[mask], expected.last_hidden_state[mask])
    assert_close(ours(ids, mask).hidden[mask], expected.last_hidden_state[mask])  # fused throughout
    for got, layer in zip(out.attention, [-1, 0], strict=True):
        assert_close(got.transpose(1, 2)[mask], expected.attentions[layer].transpose(1, 2)[mask])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("BertModel", {}),
        ("BertForMaskedLM", {"layer_norm_eps": 1e-2}),
        ("BertForTokenClassification", {"type_vocab_size": 1}),
        ("RobertaModel", {"max_position_embeddings": 514}),
        ("RobertaForMaskedLM", {"max_position_embeddings": 516, "pad_token_id": 3}),
    ],
)
def test_tiny_checkpoints_equal_transformers_at_all_512_positions(tmp_path, kind, changes):
    theirs = tiny_encoder(tmp_path, kind, **changes).base_model
    mask = torch.arange(512) < torch.tensor([[512], [7], [100]])
    mask[2] = mask[2].flip(0)  # padded on the left
    ids = torch.randint(4, 99, mask.shape).masked_fill(~mask, theirs.config.pad_token_id)
    ours = bert.Bert.from_pretrained(tmp_path)
    assert_parity(ours, theirs, ids, mask)
    with pytest.raises(ValueError, match="513 tokens"):
        ours(torch.ones(1, 513, dtype=torch.long))


@pytest.mark.parametrize("name", REAL)
def test_published_models_equal_transformers(name):
    texts = ["Police arrested two men in Oslo on Monday, officials said.", "It rained."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    assert_parity(bert.Bert.from_pretrained(name), theirs, batch.input_ids, batch.attention_mask.bool())


@pytest.mark.parametrize("name", REAL)
def test_words_get_the_ids_of_running_text(name):
    words = ["Zoë", "didn't", "unpack", "3.5", "kg", ",", "雨", "🙂"] * 30  # past MiniLM's 128
    ours, theirs = bert.Tokenizer.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    ids = [ours.cls, *(piece for word in words for piece in ours.pieces(word)), ours.sep]
    assert ids == theirs(" " + " ".join(words)).input_ids
    assert len(ours.pieces("ab-" * 100)) > 128
    assert all(ours.pieces(word) for word in ["", " ", "\u200b"])
    assert not set(ours.pieces(theirs.sep_token) + ours.pieces(theirs.mask_token)) & set(
        theirs.all_special_ids
    )


def test_attention_is_before_dropout_and_has_gradients(tmp_path):
    tiny_encoder(tmp_path, attention_probs_dropout_prob=0.5)
    model = bert.Bert.from_pretrained(tmp_path).train().requires_grad_()
    weights = model(torch.randint(99, (2, 9)), attention_layers=[1]).attention[0]
    assert torch.allclose(weights.sum(-1), torch.ones(2, 4, 9)) and weights.min() > 0
    weights.square().sum().backward()
    assert model.layers[0].qkv.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("replacement", [None, torch.zeros(3)])
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, replacement):
    name, weights = "encoder.layer.1.attention.self.key.bias", tiny_encoder(tmp_path).state_dict()
    weights = {key: value for key, value in (weights | {name: replacement}).items() if value is not None}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name):
        bert.Bert.from_pretrained(tmp_path)


def test_shards_load(tmp_path):
    theirs = tiny_encoder(tmp_path / "whole")
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    ids = torch.randint(1, 99, (1, 9))
    assert_parity(bert.Bert.from_pretrained(tmp_path / "shards"), theirs, ids, ids > 0)


@pytest.mark.parametrize("change", [{"hidden_act": "relu"}, {"position_embedding_type": "relative_key"}])
def test_what_would_be_computed_wrongly_is_refused(tmp_path, change):
    tiny_encoder(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ValueError, match=next(iter(change))):
        bert.Bert.from_pretrained(tmp_path)


def test_attention_in_bfloat16_and_as_numpy():
    text, tokenizer = "Police arrested two smugglers.", bert.Tokenizer.from_pretrained(MINILM)
    theirs = transformers.AutoModel.from_pretrained(MINILM, attn_implementation="eager")
    ids = transformers.AutoTokenizer.from_pretrained(MINILM)(text, return_tensors="pt").input_ids
    expected = torch.cat(theirs(ids, output_attentions=True).attentions).detach().numpy()
    model = bert.Bert.from_pretrained(MINILM)
    assert model(ids).hidden.numpy().shape == (1, ids.size(1), 384)
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 0.06)]:
        tokens, weights = model.to(dtype).attention(tokenizer, text)
        assert tokens == ["[CLS]", "Police", "arrested", "two", "smug", "glers", ".", "[SEP]"]
        assert abs(weights - expected).max() < tolerance


@pytest.mark.parametrize("lower", [True, False])
def test_do_lower_case_wins_over_the_normaliser(encoder, tmp_path, lower):
    folder = shutil.copytree(encoder, tmp_path / "model")
    normalizer = json.loads((folder / "tokenizer.json").read_bytes())["normalizer"]
    edit_json(folder / "tokenizer.json", normalizer=normalizer | {"lowercase": not lower})
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))
    expected = transformers.AutoTokenizer.from_pretrained(folder)("Dover").input_ids[1:-1]
    assert bert.Tokenizer.from_pretrained(folder).pieces("Dover") == expected
