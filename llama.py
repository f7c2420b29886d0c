"""Llama 3 (Dubey et al., 2024), with its attention on request.

    model = Llama.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    out = model(ids, attention_layers=[0, -1])   # out.logits [B, T, V], out.attention[0] [B, H, T, T]

Llama.read and Layer.forward tell the whole story, and Llama.generate writes with them. Before them come
their parts: RMSNorm, rotary positions, Cache, attend. After them a first reading can stop: the rest is a
faster way to generate, text to ids, and checkpoints.
Modules have their published names. "Eq." refers to the attention study, which is in eventlens/probe.

Axes: B sequences, T new tokens (the queries), K all tokens so far (the keys), D width, V vocabulary,
H query heads, G key-value heads, E the width of a head.
"""

if __name__ == "__main__":  # before the imports, so that --help and --analyse need not wait for torch
    from eventlens.probe.cli import main

    raise SystemExit(main())

import bisect
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
import jinja2
import safetensors
import tokenizers
import torch
import torch.nn.functional as F
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from torch import Tensor, nn


class InputError(ValueError):
    """The user's to mend, and no bug: a command shows its message without a traceback."""


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    feed_forward: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_eps: float
    tied: bool  # the output layer is the word table
    rope: dict[str, Any]

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Read a checkpoint's config.json, and refuse whatever this file would compute wrongly."""
        config = read_json(fetch(name, "config.json"))
        if config.get("quantization_config") or config.get("quantization"):
            raise InputError(f"{name} is quantised. Choose its unquantised original.")
        # transformers 5 writes rope_parameters; earlier versions wrote rope_theta and rope_scaling.
        rope = {"rope_theta": config.get("rope_theta", 10000.0)}
        rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (kind := rope.setdefault("rope_type", rope.get("type", "default"))) not in ("default", "llama3"):
            raise InputError(f"{name} scales RoPE by {kind}. Choose a model of Llama 3's architecture.")
        assumed = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        config.setdefault("model_type", "missing")
        for key in (key for key in assumed if config.get(key, assumed[key]) != assumed[key]):
            raise InputError(f"In the config.json of {name}, {key} is {config[key]}, not {assumed[key]}.")
        try:
            return cls(
                vocabulary=config["vocab_size"],
                width=config["hidden_size"],
                feed_forward=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=config["num_attention_heads"],
                kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
                head_width=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
                context=config["max_position_embeddings"],
                norm_eps=config.get("rms_norm_eps", 1e-6),
                tied=config.get("tie_word_embeddings", False),
                rope=rope,
            )
        except KeyError as key:
            raise InputError(f"The config.json of {name} lacks {key}. Get the model again.") from None


@dataclass
class Output:
    logits: Tensor  # [B, T, V]
    hidden: Tensor  # [B, T, D]
    attention: list[Tensor]  # [B, H, query, key] for each layer asked for


# Sees attention a block of n queries at a time, so that nobody has to keep it all. It is given the layer,
# the index of the block's first query, its weights [B, H, n, keys so far] and their output [B, H, n, E].
# The model goes on with that very output, so `output[:, head] = 0` knocks a head out.
type Watch = Callable[[int, int, Tensor, Tensor], None] | None
BLOCK = 128
type Ids = Sequence[int]
type Turn = tuple[Tensor, Tensor]  # the cos and sin of RoPE's angles
type Mask = Tensor | None


class RMSNorm(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(config.width)), config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, D] in float32 -> the same at unit root mean square, in the weights' precision."""
        x = x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return x.to(self.weight.dtype) * self.weight


def rope_frequencies(config: Config) -> Tensor:
    """[E / 2] radians that each pair of a head's dimensions turns for each position."""
    rope, E = config.rope, config.head_width
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, E, 2, device="cpu") / E)
    if rope["rope_type"] == "llama3":
        # Llama 3.1 stretches its context: slow pairs turn `factor` times slower, fast ones as before.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        slow, fast = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - slow) / (fast - slow)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: turn each pair (a, b) of x [B, H, T, E] by its angle, whose cos and sin are [T, E / 2]."""
    a, b = x.chunk(2, -1)  # published weights pair i with i + E / 2; Meta's own code pairs i with i + 1
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Cache:
    """The keys and values of the tokens so far. Lowering `length` forgets the latest ones."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Two [B, G, T, E] -> two [B, G, K, E]."""
        if layer not in self.layers:
            shape = (*k.shape[:2], self.capacity, k.size(3))
            self.layers[layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self.layers[layer]
        end = self.length + k.size(2)
        keys[:, :, self.length : end], values[:, :, self.length : end] = k, v
        return keys[:, :, :end], values[:, :, :end]


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Mask, watch: Callable[..., None] | None) -> Tensor:
    """Eq. 2, softmax(q k / sqrt(E)) v: q [B, H, T, E] and k, v [B, G, K, E] -> [B, H, T, E].

    Plainly, with each key-value head repeated for its H / G query heads:

        scores = q @ k.mT / sqrt(E)
        scores[a key after its query] = -inf
        return scores.softmax(-1) @ v

    The loop below does just that, a block of queries at a time. `visible` [T, K] hides further keys;
    only eventlens/probe/segment.py needs it.
    """
    (B, H, T, E), (G, K) = q.shape, k.shape[1:3]
    # The fused kernel never forms the weights. It is faster, except for many bfloat16 queries on a CPU.
    if watch is None and not (q.is_cpu and q.dtype == torch.bfloat16 and T > 1):
        if visible is None and 1 < T < K:
            visible = torch.ones(T, K, dtype=torch.bool, device=q.device).tril(K - T)
        causal = visible is None and T > 1
        return F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, enable_gqa=True)
    outputs, first = [], K - T
    for block in (q * E**-0.5).split(BLOCK, dim=2):
        n = block.size(2)
        seen = first + n  # later keys are hidden from the whole block
        # H / G neighbouring heads share a key-value head, so their queries go through it together.
        scores = (block.reshape(B, G, -1, E) @ k[:, :, :seen].mT).view(B, H, n, seen)
        if visible is not None:
            row = first - (K - T)  # `visible` has no rows for the cached tokens
            scores += torch.where(visible[row : row + n, :seen], 0, -math.inf).to(q.dtype)
        elif n > 1:
            scores[..., first:] += q.new_full((n, n), -math.inf).triu_(1)
        weights = scores.softmax(-1)
        outputs.append((weights.view(B, G, -1, seen) @ v[:, :, :seen]).view(B, H, n, E))
        if watch:
            watch(first, weights, outputs[-1])
        first = seen
    return torch.cat(outputs, dim=2)


class Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.index, self.head_width = index, config.head_width
        linear = partial(nn.Linear, bias=False)
        self.input_layernorm = RMSNorm(config)
        self.q_proj = linear(config.width, config.heads * config.head_width)
        self.k_proj = linear(config.width, config.kv_heads * config.head_width)
        self.v_proj = linear(config.width, config.kv_heads * config.head_width)
        self.o_proj = linear(config.heads * config.head_width, config.width)
        self.post_attention_layernorm = RMSNorm(config)
        self.gate_proj = linear(config.width, config.feed_forward)
        self.up_proj = linear(config.width, config.feed_forward)
        self.down_proj = linear(config.feed_forward, config.width)

    def forward(self, x: Tensor, turn: Turn, cache: Cache | None, visible: Mask, watch: Watch) -> Tensor:
        """[B, T, D] -> [B, T, D]"""
        h = self.input_layernorm(x)
        projected = self.q_proj(h), self.k_proj(h), self.v_proj(h)
        q, k, v = (each.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for each in projected)
        q, k = rotate(q, *turn), rotate(k, *turn)  # [B, H, T, E], and like v [B, G, T, E]
        if cache:
            k, v = cache.extend(self.index, k, v)
        mixed = attend(q, k, v, visible, partial(watch, self.index) if watch else None)
        x = x + self.o_proj(mixed.transpose(1, 2).flatten(2))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))  # SwiGLU


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.frequencies = config, rope_frequencies(config)
        blank = torch.zeros(config.vocabulary, config.width)  # random rows would only cost time to draw
        self.embed_tokens = nn.Embedding.from_pretrained(blank, freeze=False)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.norm = RMSNorm(config)
        self.lm_head = None if config.tied else nn.Linear(config.width, config.vocabulary, bias=False)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def forward(
        self, ids: Tensor, attention_layers: Sequence[int] = (), cache: Cache | None = None
    ) -> Output:
        """ids [B, T] -> logits [B, T, V], and the whole attention of the layers asked for."""
        wanted = [range(self.config.layers)[index] for index in attention_layers]  # -1 is the last
        keys = ids.size(1) + (cache.length if cache else 0)
        blocks: dict[int, list[Tensor]] = {index: [] for index in wanted}

        def keep(layer: int, first: int, weights: Tensor, output: Tensor) -> None:
            if layer in blocks:
                blocks[layer].append(F.pad(weights, (0, keys - weights.size(-1))))

        hidden = self.read(ids, cache, watch=keep if wanted else None)
        return Output(self.logits(hidden), hidden, [torch.cat(blocks[index], dim=2) for index in wanted])

    def read(
        self, ids: Tensor, cache: Cache | None = None, watch: Watch = None, visible: Mask = None
    ) -> Tensor:
        """ids [B, T] -> hidden states [B, T, D].

        With `visible` [T, K], the tokens may continue several different points of the cache at once.
        A token's position is then the number of tokens that it sees before itself.
        """
        if ids.max() >= self.config.vocabulary:
            raise InputError("The tokenizer has ids past the model's word table. Use the model's own.")
        if visible is None:
            positions = torch.arange(ids.size(1), device=ids.device) + (cache.length if cache else 0)
        else:
            positions = visible.sum(1) - 1
        self.frequencies = self.frequencies.to(ids.device)  # no buffer, which .to(dtype) would round
        angles, dtype = positions[:, None] * self.frequencies, self.norm.weight.dtype  # [T, E / 2]
        turn = angles.cos().to(dtype), angles.sin().to(dtype)
        x = self.embed_tokens(ids).float()  # the sum over layers stays in float32, at almost no cost
        for layer in self.layers:
            x = layer(x, turn, cache, visible, watch)
        if cache:
            cache.length += ids.size(1)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., D] -> [..., V]. Apart from `read`, so that only the positions which need it pay for it."""
        return F.linear(hidden, (self.lm_head or self.embed_tokens).weight)

    @torch.inference_mode()
    def generate(
        self, prompt: Ids, max_tokens: int, stop: Collection[int] = (), temperature: float = 0, seed: int = 0
    ) -> Iterator[int]:
        """The reply's tokens, without the one that stops it. Greedy at temperature 0."""
        cache, random = Cache(len(prompt) + max_tokens), torch.Generator().manual_seed(seed)
        unread = prompt
        for _ in range(max_tokens):
            hidden = self.read(torch.tensor([unread], device=self.device), cache)
            token = choose(self.logits(hidden[0, -1]), temperature, random)
            if token in stop:
                return
            yield token
            unread = [token]

    def attention(self, tokenizer: Tokenizer, text: str) -> tuple[list[str], NDArray[Any]]:
        """A text's tokens as strings, and all its attention [layer, head, query, key] in NumPy."""
        tokens = tokenizer.encode(text, start_token=True)
        out = self(torch.tensor([tokens.ids], device=self.device), range(self.config.layers))
        spelt = zip(tokens.ids, tokens.offsets, strict=True)
        strings = [text[start:end] or str(tokenizer.backend.id_to_token(i)) for i, (start, end) in spelt]
        return strings, torch.cat(out.attention).float().numpy(force=True)

    @classmethod
    def from_pretrained(
        cls, name: str | Path, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
    ) -> Self:
        """Load a hub model or a folder, one tensor at a time, so that only one copy is ever held."""
        config = Config.from_pretrained(name)
        homes: dict[str, tuple[Path, str, list[int]]] = {}  # our name -> file, published name and shape
        for path in weight_files(name):
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for key in file.offset_keys():
                        ours = re.sub(r"^model\.|self_attn\.|mlp\.", "", key)
                        homes[ours] = path, key, file.get_slice(key).get_shape()
            except safetensors.SafetensorError:
                raise InputError(f"{path} is cut short or damaged. Delete it and get it again.") from None
        if config.tied and "lm_head.weight" in homes:  # as in transformers, a saved output layer counts
            config = replace(config, tied="embed_tokens.weight" not in homes)
            homes.setdefault("embed_tokens.weight", homes["lm_head.weight"])
        with torch.device("meta"):  # shapes only; the checkpoint's tensors are assigned below
            model = cls(config)
        state = {}
        for ours, blank in model.state_dict().items():
            if ours not in homes or homes[ours][2] != list(blank.shape):
                raise InputError(f"{name} has no tensor {ours} of shape {list(blank.shape)}. Get it again.")
            with safetensors.safe_open(homes[ours][0], "pt") as file:  # anew, to let go of the pages read
                state[ours] = file.get_tensor(homes[ours][1]).to(device, dtype, copy=True)
        model.load_state_dict(state, assign=True)
        return model.eval().requires_grad_(False)


def choose(logits: Tensor, temperature: float, random: torch.Generator) -> int:
    """[V] -> a token."""
    if temperature == 0:
        return int(logits.argmax())
    scaled = (logits - logits.max()).cpu().double() / temperature
    return int(torch.multinomial(scaled.softmax(-1), 1, generator=random))


# Drafting: the reply of Llama.generate, several times sooner when it copies from the prompt


@torch.inference_mode()
def generate_by_drafts(
    model: Llama, prompt: Ids, limit: int, stop: Collection[int], temperature: float, seed: int, watch: Watch
) -> list[int]:
    """Checking many tokens costs little more than making one, so each pass also reads a guess at the next.

    `watch` sees each token of the prompt and the reply once. It cannot steer: it waits for the check.
    """
    tokens, cache, random = list(prompt), Cache(len(prompt) + limit), torch.Generator().manual_seed(seed)
    if prompt[:-1]:
        model.read(torch.tensor([prompt[:-1]], device=model.device), cache, watch)
    blocks: list[tuple[int, int, Tensor, Tensor]] = []
    while True:
        guesses = draft(tokens)[: cache.capacity - len(tokens)]
        ids = torch.tensor([[tokens[-1], *guesses]], device=model.device)
        hidden = model.read(ids, cache, watch and (lambda *block: blocks.append(block)))
        for logits, guess in zip(model.logits(hidden[0]), [*guesses, None], strict=True):
            token = choose(logits, temperature, random)
            if token != guess or token in stop:
                break
            tokens.append(token)
        end = cache.length = len(tokens)  # forget the wrong guesses
        while watch and blocks:
            layer, first, weights, output = blocks.pop(0)
            watch(layer, first, weights[:, :, : end - first, :end], output[:, :, : end - first])
        if token in stop or end == cache.capacity:
            return tokens[len(prompt) :]
        tokens.append(token)


def draft(tokens: list[int]) -> list[int]:
    """What came next when the last tokens occurred before. The longer the match, the longer the guess."""
    text = "".join(map(chr, tokens))  # a character for each token, so that str can search
    for n in (64, 32, 16, 8, 4, 2):
        if (at := text.rfind(text[-n:], 0, -1)) >= 0:
            return list(itertools.islice(itertools.cycle(tokens[at + n :]), 2 * n - 1))  # a model may loop
    return []


# Text


@dataclass
class Tokens:
    ids: list[int]
    offsets: list[tuple[int, int]]  # in characters; a token's leading space is inside


class Tokenizer:
    """Text -> ids. Only the chat template can write a special token; in anyone's text it stays text."""

    def __init__(self, name: str | Path) -> None:
        # The files that a model may lack come first, so that a cached tokenizer.json needs no request.
        ask = not find(name, "tokenizer.json", ask=False)
        self.generation = read_json(find(name, "generation_config.json", ask))
        self.settings = read_json(find(name, "tokenizer_config.json"))
        named = [*read_json(find(name, "special_tokens_map.json", ask)).items(), *self.settings.items()]
        named = [(key, value) for key, value in named if key.endswith("_token") and value]  # bos_token, ...
        self.named = {key: value["content"] if isinstance(value, dict) else value for key, value in named}
        find(name, "chat_template.jinja", ask)
        self.name, path = name, fetch(name, "tokenizer.json")
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path} is damaged ({error}). Delete it and get it again.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        # `defuse` breaks a special token's text with a NUL, which goes again once special tokens are matched.
        steps = [tokenizers.normalizers.Replace("\0", ""), self.backend.normalizer]
        self.backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
        added = self.backend.get_added_tokens_decoder().values()
        special = [re.escape(token.content) for token in added if token.special]
        self.special = re.compile("|".join(special) or "\0")

    def defuse(self, text: str) -> str:
        return self.special.sub(lambda match: f"{match[0][0]}\0{match[0][1:]}", text)

    def encode(self, text: str, start_token: bool = False, defused: bool = False) -> Tokens:
        text = text if defused else self.defuse(text)
        encoding = self.backend.encode(text, add_special_tokens=start_token)
        breaks = [match.start() for match in re.finditer("\0", text)]
        before = partial(bisect.bisect_left, breaks)  # offsets count the NULs, and the real text has none
        return Tokens(encoding.ids, [(a - before(a), b - before(b)) for a, b in encoding.offsets])

    def chat(self, messages: Sequence[dict[str, str]]) -> tuple[str, Tokens]:
        """The text and tokens of a conversation in the checkpoint's own template, up to the reply."""
        defused = [message | {"content": self.defuse(message["content"])} for message in messages]
        try:
            text = self.template.render(messages=defused, add_generation_prompt=True, **self.named)
        except jinja2.TemplateError as error:
            remedy = "If it takes no system turn, give prompts without one"
            raise InputError(f"The chat template of {self.name} failed ({error}). {remedy}.") from None
        return text.replace("\0", ""), self.encode(text, defused=True)  # the template wrote its start token

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    @cached_property
    def stop(self) -> set[int]:
        """The ids that end a reply. Llama 3 Instruct has two."""
        ids = self.generation.get("eos_token_id")
        ids = read_json(fetch(self.name, "config.json")).get("eos_token_id") if ids is None else ids
        last = self.backend.token_to_id(self.named.get("eos_token", ""))
        return {token for token in [*(ids if isinstance(ids, list) else [ids]), last] if token is not None}

    @cached_property
    def template(self) -> jinja2.Template:
        source: Any = self.settings.get("chat_template")
        if path := find(self.name, "chat_template.jinja", ask=not source):
            source = path.read_text("utf-8")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise InputError(f"{self.name} has no chat template. Choose its Instruct version.")
        # transformers' tag for marking replies in training changes no text.
        source = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: f"{tag[1]}{tag[2] or ''}with", source)

        def refuse(message: str) -> None:
            raise jinja2.TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        sandbox.add_extension("jinja2.ext.loopcontrols")
        today = date(2024, 7, 26)  # Llama 3.2's template prints the date. A fixed one makes results repeat
        return sandbox.from_string(source, {"raise_exception": refuse, "strftime_now": today.strftime})


# Checkpoints


def weight_files(name: str | Path) -> list[Path]:
    """The shards that the index names, whatever else lies beside them, or else the one file."""
    whole = find(name, "model.safetensors", ask=False)
    index = read_json(find(name, "model.safetensors.index.json", ask=not whole))
    shards = sorted(set(index.get("weight_map", {}).values()))
    sharded = shards and (not whole or find(name, shards[0], ask=False))  # an index can outlive its shards
    return [fetch(name, file) for file in (shards if sharded else ["model.safetensors"])]


def read_json(path: Path | None) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError:
        raise InputError(f"{path} is cut short or damaged. Delete it and get it again.") from None


def fetch(name: str | Path, file: str) -> Path:
    if path := find(name, file):
        return path
    raise FileNotFoundError(f"{name} has no {file}. Choose a model with safetensors and a tokenizer.json.")


def find(name: str | Path, file: str, ask: bool = True) -> Path | None:
    """One file of a folder or of a hub model. The hub is asked only for what the cache lacks, if `ask`."""
    access = f"ask for access at https://huggingface.co/{name} and run `hf auth login`"
    try:
        found = str(Path(name, file)) if Path(name).is_dir() else hub.try_to_load_from_cache(str(name), file)
        if found is None and ask:
            found = hub.hf_hub_download(str(name), file)
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.GatedRepoError:
        raise PermissionError(f"{name} is gated. To use it, {access}.") from None
    except hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError:
        raise InputError(f"{name} is no folder and no public model. Check the spelling.") from None
    except Exception as error:  # whatever the hub's HTTP client raises
        answer = error.__cause__
        if isinstance(answer, hub.errors.HfHubHTTPError) and answer.response.status_code == 404:
            return None  # a mirror's answer, which lacks the hub's own error code
        cause = f"Could not download {name} ({type(error).__name__})"
        raise ConnectionError(f"{cause}. Check the network and the disk. If it is gated, {access}.") from None
    return Path(found) if isinstance(found, str) and Path(found).is_file() else None
