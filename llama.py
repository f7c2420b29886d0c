"""Llama 3 (Dubey et al., 2024), with its attention on request.

    model = Llama.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    out = model(ids, attention_layers=[0, -1])   # out.logits [B, T, V], out.attention[0] [B, H, T, T]

Read in order: Config, the primitives (RMSNorm, rotary positions, Cache), attend, Layer, Llama.forward,
then generate with its helpers, choose and Drafter. The rest turns text into ids and opens checkpoints.
Modules have their published names. "Eq." refers to the attention study, which is in eventlens/probe.

Axes: B sequences, T new tokens (the queries), K all tokens so far (the keys), D width, V vocabulary,
H query heads, G key-value heads, E the width of a head.
"""

if __name__ == "__main__":  # before the imports, so that --help and --analyse need not wait for torch
    from eventlens.probe.cli import main

    raise SystemExit(main())

import bisect
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self

import huggingface_hub as hub
import jinja2.sandbox
import safetensors
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
            raise ValueError(f"{name} is quantised. Choose its unquantised original.")
        # transformers 5 writes rope_parameters; earlier versions wrote rope_theta and rope_scaling.
        rope = {"rope_theta": config.get("rope_theta", 10000.0)}
        rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
        config["rope_type"] = rope.setdefault("rope_type", rope.get("type", "default"))
        known: dict[str, list[Any]] = {
            "model_type": ["llama"],
            "rope_type": ["default", "llama3"],
            "hidden_act": ["silu"],
            "attention_bias": [False],
            "mlp_bias": [False],
        }
        for key, values in known.items():
            if config.get(key, values[0]) not in values:
                raise ValueError(f"{name} has {key}={config[key]}. Choose a model of Llama 3's architecture.")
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
            raise ValueError(f"The config.json of {name} lacks {key}. Get the model again.") from None


@dataclass
class Output:
    logits: Tensor  # [B, T, V]
    hidden: Tensor  # [B, T, D]
    attention: list[Tensor]  # [B, H, query, key] for each layer asked for


# Sees attention a block of n queries at a time, so that nobody has to keep it all. It is given the layer,
# the index of the block's first query, its weights [B, H, n, keys so far] and their output [B, H, n, E].
Watch = Callable[[int, int, Tensor, Tensor], None]
BLOCK = 128


class RMSNorm(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(config.width)), config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, D] in float32 -> the same at unit root mean square, in the weights' precision."""
        scale = (x * x).mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        return (x * scale).to(self.weight.dtype) * self.weight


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


def rotation(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """angles [T, E / 2] -> [cos, cos] and [-sin, sin], each [T, E], for `rotate`."""
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (a, b) of x [B, H, T, E] into (a cos - b sin, b cos + a sin).

    Published weights pair dimension i with i + E / 2, so x is [a, b] and the roll gives [b, a].
    Meta's own code pairs i with i + 1.
    """
    return (x * cos).addcmul_(x.roll(x.size(-1) // 2, dims=-1), sin)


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


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, watch: Callable[..., None] | None
) -> Tensor:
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
        return F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None and T > 1, enable_gqa=True
        )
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

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def forward(
        self,
        x: Tensor,
        turn: tuple[Tensor, Tensor],
        cache: Cache | None,
        visible: Tensor | None,
        watch: Watch | None,
    ) -> Tensor:
        """[B, T, D] -> [B, T, D]"""
        h = self.input_layernorm(x)
        q = self.heads(self.q_proj(h))  # [B, H, T, E]
        k, v = self.heads(self.k_proj(h)), self.heads(self.v_proj(h))  # [B, G, T, E]
        q, k = rotate(q, *turn), rotate(k, *turn)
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
        self,
        ids: Tensor,
        cache: Cache | None = None,
        watch: Watch | None = None,
        visible: Tensor | None = None,
    ) -> Tensor:
        """ids [B, T] -> hidden states [B, T, D].

        With `visible` [T, K], the tokens may continue several different points of the cache at once.
        A token's position is then the number of tokens that it sees before itself.
        """
        if visible is None:
            positions = torch.arange(ids.size(1), device=ids.device) + (cache.length if cache else 0)
        else:
            positions = visible.sum(1) - 1
        self.frequencies = self.frequencies.to(ids.device)  # no buffer, which .to(dtype) would round
        turn = rotation(positions[:, None] * self.frequencies, self.norm.weight.dtype)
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
        self,
        prompt: Sequence[int],
        max_tokens: int,
        stop: Collection[int] = (),
        temperature: float = 0.0,
        seed: int = 0,
        watch: Watch | None = None,
    ) -> Iterator[int]:
        """The reply's tokens, without the one that stops it. Greedy at temperature 0.

        The plain loop is: read the newest token, choose the next, repeat. But checking many tokens costs
        little more than making one. So each pass also reads a draft of what may come next, and keeps as
        much of it as the model would have chosen. The reply is that of the plain loop.
        `watch` sees each token of the prompt and of the reply once, and no draft that was turned down.
        """
        tokens, end = list(prompt), len(prompt) + max_tokens
        cache, random = Cache(end), torch.Generator(self.device).manual_seed(seed)
        drafter = Drafter(tokens, stop)
        held: list[tuple[int, int, Tensor, Tensor]] = []  # attention, until its draft is judged
        if watch and len(tokens) > 1:  # the prompt's attention need not be held back, as a draft's is
            self.read(torch.tensor([tokens[:-1]], device=self.device), cache, watch)
        while len(tokens) < end or (watch and cache.length < end):  # `watch` needs the last token read too
            draft = drafter.propose(end - len(tokens))
            ids = torch.tensor([tokens[cache.length :] + draft], device=self.device)
            hidden = self.read(ids, cache, (lambda *block: held.append(block)) if watch else None)
            new = []  # the part of the draft that was right, and one token more
            for token in choose(self.logits(hidden[0, -1 - len(draft) :]), temperature, random):
                new.append(token)
                if new != draft[: len(new)]:
                    break
            cache.length = len(tokens) + len(new) - 1  # forget the rest of the draft
            for layer, first, weights, output in held:
                if watch and (kept := cache.length - first) > 0:
                    watch(layer, first, weights[:, :, :kept, : cache.length], output[:, :, :kept])
            held.clear()
            for token in new[: end - len(tokens)]:
                if token in stop:
                    return
                tokens.append(token)
                yield token

    @classmethod
    def from_pretrained(
        cls, name: str | Path, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
    ) -> Self:
        """Load a hub model or a folder, one tensor at a time, so that only one copy is ever held."""
        config = Config.from_pretrained(name)
        homes: dict[str, tuple[Path, list[int]]] = {}  # each tensor's file and shape
        for path in weight_files(name):
            try:
                with safetensors.safe_open(path, "pt") as file:
                    homes |= {key: (path, file.get_slice(key).get_shape()) for key in file.offset_keys()}
            except safetensors.SafetensorError:
                raise ValueError(f"{path} is cut short or damaged. Delete it and get it again.") from None
        with torch.device("meta"):  # shapes only; the checkpoint's tensors are assigned below
            model = cls(config)
        state = {}
        for ours, blank in model.state_dict().items():
            theirs = published_name(ours)
            if theirs not in homes or homes[theirs][1] != list(blank.shape):
                raise ValueError(
                    f"{name} has no tensor {theirs} of shape {list(blank.shape)}. Get the model again."
                )
            with safetensors.safe_open(homes[theirs][0], "pt") as file:  # anew, to let go of the pages read
                state[ours] = file.get_tensor(theirs).to(device, dtype, copy=True)
        model.load_state_dict(state, assign=True)
        return model.eval().requires_grad_(False)


def choose(logits: Tensor, temperature: float, random: torch.Generator) -> Iterator[int]:
    """[T, V] -> a token for each row. Rows that are not reached draw no random number."""
    if temperature == 0:
        return iter(logits.argmax(-1).tolist())
    scaled = ((row - row.max()).double() / temperature for row in logits.float())
    return (int(torch.multinomial(row.softmax(-1), 1, generator=random)) for row in scaled)


class Drafter:
    """Guesses that the text will go on as it did when its last few tokens occurred before."""

    def __init__(self, tokens: list[int], stop: Collection[int]) -> None:
        self.tokens, self.stop = tokens, stop  # the list grows as the reply does
        self.after: dict[tuple[int, ...], int] = {}  # a run of tokens -> the index that last followed it
        self.indexed = 0

    def propose(self, room: int) -> list[int]:
        tokens = self.tokens
        for index in range(self.indexed, len(tokens)):
            self.after |= {tuple(tokens[index - n : index]): index for n in (2, 4, 8) if n <= index}
        self.indexed = len(tokens)
        source = next(filter(None, (self.after.get(tuple(tokens[-n:])) for n in (8, 4, 2))), None)
        if source is None:
            return []
        matched = 1  # the longer the text has been a copy, the more of it is worth drafting
        while matched < min(source, 64) and tokens[source - matched - 1] == tokens[-matched - 1]:
            matched += 1
        period = len(tokens) - source  # a model that loops copies from its own draft
        draft = [tokens[source + i % period] for i in range(min(room, 2 * matched, BLOCK - 1))]
        return draft[: next((i for i, token in enumerate(draft) if token in self.stop), None)]


# Text


@dataclass
class Tokens:
    ids: list[int]
    offsets: list[tuple[int, int]]  # in characters; a token's leading space is inside


class Tokenizer:
    """Text -> ids. Only the chat template can write a special token; in anyone's text it stays text."""

    def __init__(self, name: str | Path) -> None:
        self.name, path = name, fetch(name, "tokenizer.json")
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} is damaged ({error}). Delete it and get it again.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        # `defuse` breaks a special token's text with a NUL, which goes again once special tokens are matched.
        steps = [tokenizers.normalizers.Replace("\0", ""), self.backend.normalizer]
        self.backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
        added = self.backend.get_added_tokens_decoder().values()
        special = [re.escape(token.content) for token in added if token.special]
        self.special = re.compile("|".join(special) or "\0")

    def defuse(self, text: str) -> str:
        text.encode()  # half a surrogate pair is no text, and is refused here
        return self.special.sub(lambda match: f"{match[0][0]}\0{match[0][1:]}", text)

    def tokens(self, defused: str, start_token: bool) -> Tokens:
        encoding = self.backend.encode(defused, add_special_tokens=start_token)
        breaks = [match.start() for match in re.finditer("\0", defused)]
        before = partial(bisect.bisect_left, breaks)  # offsets count the NULs, and the real text has none
        return Tokens(encoding.ids, [(a - before(a), b - before(b)) for a, b in encoding.offsets])

    def encode(self, text: str, start_token: bool = False) -> Tokens:
        return self.tokens(self.defuse(text), start_token)

    def chat(self, messages: Sequence[dict[str, str]]) -> tuple[str, Tokens]:
        """The text and tokens of a conversation in the checkpoint's own template, up to the reply."""
        defused = [message | {"content": self.defuse(message["content"])} for message in messages]
        try:
            text = self.template.render(messages=defused, add_generation_prompt=True, **self.named)
        except jinja2.TemplateError as error:
            raise ValueError(
                f"The chat template of {self.name} failed ({error}). Choose another model."
            ) from None
        return text.replace("\0", ""), self.tokens(text, start_token=False)  # the template wrote its own

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(fetch(self.name, "tokenizer_config.json"))

    @cached_property
    def named(self) -> dict[str, str]:
        """bos_token, eos_token and the like."""
        named = {key: value for key, value in self.settings.items() if key.endswith("_token") and value}
        return {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}

    @cached_property
    def stop(self) -> set[int]:
        """The ids that end a reply. Llama 3 Instruct has two."""
        ids = optional_json(self.name, "generation_config.json").get("eos_token_id")
        ids = read_json(fetch(self.name, "config.json")).get("eos_token_id") if ids is None else ids
        last = self.backend.token_to_id(self.named.get("eos_token", ""))
        return {token for token in [*(ids if isinstance(ids, list) else [ids]), last] if token is not None}

    @cached_property
    def template(self) -> jinja2.Template:
        try:
            source: Any = fetch(self.name, "chat_template.jinja").read_text("utf-8")
        except (FileNotFoundError, ConnectionError) as error:
            source = self.settings.get("chat_template")
            if not source and isinstance(error, ConnectionError):
                raise
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise ValueError(f"{self.name} has no chat template. Choose its Instruct version.")

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Llama 3.2's template prints today's date. A fixed one makes results repeat.
        return sandbox.from_string(
            source, {"raise_exception": refuse, "strftime_now": date(2024, 7, 26).strftime}
        )


# Checkpoints


def published_name(ours: str) -> str:
    """layers.3.up_proj.weight -> model.layers.3.mlp.up_proj.weight"""
    name = re.sub(r"[qkvo]_proj", r"self_attn.\g<0>", ours)
    name = re.sub(r"(gate|up|down)_proj", r"mlp.\g<0>", name)
    return name if name == "lm_head.weight" else f"model.{name}"


def weight_files(name: str | Path) -> list[Path]:
    """The shards that the index names, whatever else lies beside them, or else the one file."""
    shards = optional_json(name, "model.safetensors.index.json").get("weight_map", {}).values()
    return [fetch(name, file) for file in sorted(set(shards)) or ["model.safetensors"]]


def optional_json(name: str | Path, file: str) -> dict[str, Any]:
    try:
        return read_json(fetch(name, file))
    except (FileNotFoundError, ConnectionError):  # offline, the cache may not know that there is none
        return {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise ValueError(f"{path} is cut short or damaged. Delete it and get it again.") from None


def fetch(name: str | Path, file: str) -> Path:
    """One file of a folder or of a hub model. The cache comes first, so a cached model needs no network."""
    absent = FileNotFoundError(f"{name} has no {file}. Choose a model with safetensors and a tokenizer.json.")
    if Path(name).is_dir():
        if not Path(name, file).is_file():
            raise absent
        return Path(name, file)
    access = f"ask for access at https://huggingface.co/{name} and run `hf auth login`"
    try:
        cached = hub.try_to_load_from_cache(str(name), file)
        if cached is None:
            cached = hub.hf_hub_download(str(name), file)
    except hub.errors.RemoteEntryNotFoundError:
        raise absent from None
    except hub.errors.GatedRepoError:
        raise PermissionError(f"{name} is gated. To use it, {access}.") from None
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        raise FileNotFoundError(f"{name} is no folder and no public model. Check the spelling.") from None
    except Exception as error:  # whatever the hub's HTTP client raises
        raise ConnectionError(
            f"Could not download {name} ({type(error).__name__}). Check the network, the disk and the "
            f"spelling. If the model is gated, {access}."
        ) from None
    if not isinstance(cached, str):  # the cache remembers that the model has no such file
        raise absent
    return Path(cached)
