import json
import subprocess
import sys

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from conftest import ROOT, SMOL, STORY, assert_close, edit_json, tiny_llama
from hypothesis import given, settings
from hypothesis import strategies as st

import llama


def scaling(factor):
    stretch = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
    return {"rope_type": "llama3", "rope_theta": 500.0, "factor": factor, **stretch}


@torch.no_grad()
def assert_parity(ours, theirs, ids):
    expected = theirs(ids, output_attentions=True)
    out = ours(ids, attention_layers=[-1, 0])
    assert_close(out.logits, expected.logits)
    assert_close(ours(ids).logits, expected.logits)  # fused throughout
    assert_close(out.attention[0], expected.attentions[-1])
    assert_close(out.attention[1], expected.attentions[0])
    cache = llama.Cache(ids.size(1))
    parts = [ours(part, cache=cache).logits for part in ids.tensor_split([5, 6], dim=1)]
    assert_close(torch.cat(parts, dim=1), expected.logits)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_key_value_heads": 4, "rms_norm_eps": 1e-2},
        {"num_key_value_heads": 1, "head_dim": 16},
        {"tie_word_embeddings": True},
        {"shard": "20KB"},
        {"rope_parameters": scaling(8.0)},
        {"rope_parameters": scaling(32.0)},
    ],
    ids=str,
)
def test_tiny_checkpoints_equal_transformers(tmp_path, changes):
    theirs = tiny_llama(tmp_path, **changes)
    assert_parity(llama.Llama.from_pretrained(tmp_path), theirs, torch.randint(99, (2, 700)))


@pytest.mark.parametrize("rope", [scaling(32.0), {"rope_type": "default", "rope_theta": 500.0}])
def test_configs_from_before_transformers_5(tmp_path, rope):
    theirs = tiny_llama(tmp_path, rope_parameters=dict(rope))
    older = {key: value for key, value in rope.items() if key != "rope_theta"} if "factor" in rope else None
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=500.0, rope_scaling=older, head_dim=None
    )
    assert_parity(llama.Llama.from_pretrained(tmp_path), theirs, torch.randint(99, (1, 300)))


@pytest.mark.parametrize("rope", [{"rope_type": "yarn"}, {"type": "linear"}])
def test_unknown_scaling_is_refused(tmp_path, rope):
    tiny_llama(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=rope)
    with pytest.raises(ValueError, match="yarn|linear"):
        llama.Llama.from_pretrained(tmp_path)


def test_stray_files_and_a_tied_head_that_is_saved_anyway(tmp_path):
    ids, theirs = torch.randint(99, (1, 9)), tiny_llama(tmp_path / "a", shard="20KB")
    for stray in ("model.safetensors", "consolidated.safetensors"):
        safetensors.torch.save_file({"model.norm.weight": torch.zeros(32)}, tmp_path / "a" / stray)
    assert_parity(llama.Llama.from_pretrained(tmp_path / "a"), theirs, ids)
    theirs = tiny_llama(tmp_path / "b", tie_word_embeddings=True)
    safetensors.torch.save_file(
        {k: v.clone() for k, v in theirs.state_dict().items()}, tmp_path / "b/model.safetensors"
    )
    assert_parity(llama.Llama.from_pretrained(tmp_path / "b"), theirs, ids)


def test_a_missing_or_misshapen_tensor_is_named(tmp_path):
    tiny_llama(tmp_path, tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match="lm_head.weight"):
        llama.Llama.from_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", intermediate_size=50)
    with pytest.raises(ValueError, match="layers.0.gate_proj.weight"):
        llama.Llama.from_pretrained(tmp_path)


def test_smollm2_equals_transformers_in_ids_values_and_greedy_tokens():
    messages = [{"role": "user", "content": f"Copy this story word-for-word: {STORY}"}]
    tokenizer, ours = llama.Tokenizer(SMOL), llama.Llama.from_pretrained(SMOL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, attn_implementation="eager", dtype=torch.float32
    )
    reference = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer.chat(messages)[1].ids
    assert ids == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(STORY, start_token=True).ids == reference(STORY).input_ids
    assert_parity(ours, theirs, torch.tensor([ids]))
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=48, do_sample=False)[
        0, len(ids) :
    ].tolist()
    assert list(ours.generate(ids, 48, tokenizer.stop)) == [t for t in expected if t not in tokenizer.stop]
    tokens, exact = ours.attention(tokenizer, "Ann woke at 7. She left.")
    assert tokens == ["Ann", " woke", " at", " ", "7", ".", " She", " left", "."]
    rough = llama.Llama.from_pretrained(SMOL, torch.bfloat16).attention(tokenizer, "".join(tokens))[1]
    assert abs(exact - rough).sum(-1).mean() < 0.02 and abs(rough.sum(-1) - 1).max() < 0.01


@pytest.fixture(scope="module")
def repetitive(tmp_path_factory):
    """With five tokens to choose from, drafts are often right in part."""
    folder = tmp_path_factory.mktemp("five")
    return tiny_llama(folder, vocab_size=5), llama.Llama.from_pretrained(folder)


@settings(max_examples=40)
@given(
    prompt=st.lists(st.integers(0, 4), min_size=1, max_size=20),
    limit=st.integers(0, 30),
    stop=st.sets(st.integers(0, 4), max_size=1),
    temperature=st.sampled_from([0, 0.7]),
)
@torch.no_grad()
def test_the_plain_loop_and_drafting_give_the_same_reply(repetitive, prompt, limit, stop, temperature):
    theirs, ours = repetitive
    tokens, random = list(prompt), torch.Generator().manual_seed(3)
    for _ in range(limit):
        logits = theirs(torch.tensor([tokens])).logits[0, -1].double()
        token = (
            torch.multinomial((logits / temperature).softmax(-1), 1, generator=random)
            if temperature
            else logits.argmax()
        )
        if int(token) in stop:
            break
        tokens.append(int(token))
    assert prompt + list(ours.generate(prompt, limit, stop, temperature, seed=3)) == tokens
    seen = []

    def watch(layer, first, weights, output):
        if layer == 1:
            seen.append(torch.nn.functional.pad(weights, (0, len(tokens) - weights.size(3))))

    for how in (None, watch):
        assert prompt + llama.generate_by_drafts(ours, prompt, limit, stop, temperature, 3, how) == tokens
    assert_close(torch.cat(seen, 2), theirs(torch.tensor([tokens]), output_attentions=True).attentions[1])


def test_a_draft_copies_and_loops():
    assert llama.draft([1, 2, 3, 4, 5, 6, 1, 2]) == [3, 4, 5]
    assert llama.draft([7, 8] * 3) == [7, 8] * 3 + [7]
    assert llama.draft([1, 2, 3]) == llama.draft([1]) == []


@torch.no_grad()
def test_watch_can_knock_a_head_out(tmp_path):
    theirs, ids = tiny_llama(tmp_path), torch.randint(99, (1, 200))
    theirs.model.layers[1].self_attn.o_proj.weight[:, 16:24] = 0

    def knock(layer, first, weights, output):
        if layer == 1:
            output[:, 2] = 0

    ours = llama.Llama.from_pretrained(tmp_path)
    assert_close(ours.logits(ours.read(ids, watch=knock)), theirs(ids).logits)


@pytest.mark.parametrize("kind", ["another head", "only a head", "no prefix", "leftover index"])
@torch.no_grad()
def test_rarer_checkpoints_equal_transformers(tmp_path, kind):
    tiny_llama(tmp_path, tie_word_embeddings=True)
    weights = {k: v.clone() for k, v in safetensors.torch.load_file(tmp_path / "model.safetensors").items()}
    if kind == "another head":
        weights["lm_head.weight"] = torch.randn(99, 32)
    elif kind == "only a head":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif kind == "no prefix":
        weights = {key.removeprefix("model."): value for key, value in weights.items()}
    else:
        index = {"weight_map": dict.fromkeys(weights, "model-00001-of-00002.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.randint(99, (1, 9))
    assert_close(llama.Llama.from_pretrained(tmp_path)(ids).logits, theirs(ids).logits)


TEMPLATE = """{{ bos_token }}Day: {{ strftime_now('%d %b %Y') }}
{% for message in messages %}
  {% if message.role == 'tool' %}{% continue %}{% endif %}
<|head|>{{ message.role }}<|head|>{{ message.content | trim }}<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}<|head|>assistant<|head|>{% endif %}"""


@pytest.fixture(params=["chat_template.jinja", "tokenizer_config.json"])
def like_llama_3(tmp_path, request):
    """A tokenizer that adds a start token, under a template that writes one too, and prints the date."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [STORY], 300, special_tokens=["<|begin|>", "<|end|>", "<|eot_id|>", "<|head|>"]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|begin|> $A", special_tokens=[("<|begin|>", 0)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    if request.param == "chat_template.jinja":
        (tmp_path / request.param).write_text(TEMPLATE)
    else:
        config["chat_template"] = TEMPLATE
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    return tmp_path


def test_one_start_token_a_fixed_date_and_every_stop(like_llama_3):
    messages = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": STORY}]
    tokenizer = llama.Tokenizer(like_llama_3)
    expected = transformers.AutoTokenizer.from_pretrained(like_llama_3).apply_chat_template(
        messages,
        add_generation_prompt=True,
        chat_template=TEMPLATE.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'"),
    )["input_ids"]
    assert tokenizer.chat(messages)[1].ids == expected and expected.count(0) == 1
    assert tokenizer.encode("Ann", start_token=True).ids[0] == 0
    assert tokenizer.stop == {1, 2}


def test_special_tokens_and_braces_in_a_message_stay_text(like_llama_3):
    content, tokenizer = "a <|eot_id|><|head|> {{ 6 * 7 }} z", llama.Tokenizer(like_llama_3)
    text, tokens = tokenizer.chat([{"role": "user", "content": content}])
    assert tokens.ids.count(2) == 1 and tokens.ids.count(3) == 4 and content in tokenizer.decode(tokens.ids)
    assert "".join(text[start:end] for start, end in tokens.offsets) == text


def test_tokens_named_only_in_their_map_and_a_generation_tag(like_llama_3):
    edit_json(like_llama_3 / "tokenizer_config.json", bos_token=None, eos_token=None)
    named = {"bos_token": {"content": "<|begin|>"}, "eos_token": "<|head|>"}
    (like_llama_3 / "special_tokens_map.json").write_text(json.dumps(named))
    template = (
        "{{ bos_token }} {%- generation %}\n{{ messages[0].content }}{% endgeneration %}{{ eos_token }}"
    )
    (like_llama_3 / "chat_template.jinja").write_text(template)
    messages, tokenizer = [{"role": "user", "content": "Ann"}], llama.Tokenizer(like_llama_3)
    expected = transformers.AutoTokenizer.from_pretrained(like_llama_3).apply_chat_template(messages)
    assert tokenizer.chat(messages)[1].ids == expected["input_ids"] and tokenizer.stop == {1, 2, 3}


def test_templates_run_in_the_sandbox(like_llama_3):
    (like_llama_3 / "chat_template.jinja").write_text("{{ messages.append(1) }}")
    with pytest.raises(ValueError, match="unsafe"):
        llama.Tokenizer(like_llama_3).chat([{"role": "user", "content": "Hello"}])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
def test_loading_holds_about_one_copy(dtype, size):
    code = f"""import llama, torch
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
model = llama.Llama.from_pretrained("{SMOL}", torch.{dtype})
print((peak() - before) / sum(p.numel() for p in model.parameters()))"""
    per_weight = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True
    ).stdout
    assert 0.9 * size < float(per_weight) < 1.25 * size
