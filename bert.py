"""BERT (Devlin et al., 2019) and RoBERTa (Liu et al., 2019), with their attention on request.

    model = Bert.from_pretrained("google-bert/bert-base-uncased")
    out = model(ids, mask, attention_layers=[-1])   # out.hidden [B, T, D], out.attention[0] [B, H, T, T]

The two are one architecture. They differ in their tokenizer and in where positions start.
Read in order: Config, attend, Layer, Bert. The rest turns words into ids and opens checkpoints.

Axes: B sequences, T tokens, D width, H heads, E = D / H the width of a head.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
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
    positions: int
    token_types: int = 2
    first_position: int = 0
    norm_eps: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1

    @property
    def max_tokens(self) -> int:
        return self.positions - self.first_position

    @classmethod
    def from_published(cls, config: dict[str, Any]) -> Self:
        """Read a checkpoint's config.json, and refuse whatever this file would compute wrongly."""
        kind = config.get("model_type")
        if kind not in ("bert", "roberta"):
            raise ValueError(f"This is a {kind} model. Choose a BERT or RoBERTa one.")
        if config.get("quantization_config"):
            raise ValueError("This model is quantised. Choose its unquantised original.")
        assumed = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
        for key, usual in assumed.items():
            if config.get(key, usual) != usual:
                raise ValueError(f"This model has {key}={config[key]}. Choose one with {key}={usual}.")
        try:
            return cls(
                vocabulary=config["vocab_size"],
                width=config["hidden_size"],
                feed_forward=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=config["num_attention_heads"],
                positions=config["max_position_embeddings"],
                token_types=config.get("type_vocab_size", 2),
                # RoBERTa counts from just past its padding id, so 512 of its 514 positions are usable.
                first_position=config.get("pad_token_id", 1) + 1 if kind == "roberta" else 0,
                norm_eps=config.get("layer_norm_eps", 1e-12),
                dropout=config.get("hidden_dropout_prob", 0.1),
                attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
            )
        except KeyError as key:
            raise ValueError(f"The model's config.json lacks {key}. Get the model again.") from None


@dataclass
class Output:
    hidden: Tensor  # [B, T, D]
    attention: list[Tensor]  # [B, H, query, key] for each layer asked for, before dropout


def dropout(x: Tensor, rate: float) -> Tensor:
    """F.dropout at a third of its cost on a CPU; a first reading can skip the body."""
    if rate == 0:
        return x
    # Drawing is the slow part, so each random 64-bit number is cut in four and decides four elements.
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64, device=x.device).random_(-(2**63), None)
    keep = bits.view(torch.int16)[: x.numel()].view(x.shape) >= round(rate * 2**16) - 2**15
    return x * keep.to(x.dtype) / (1 - rate)


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rate: float, explicit: bool
) -> tuple[Tensor, Tensor | None]:
    """softmax(q k / sqrt(E) + bias) v: three [B, H, T, E] -> [B, H, T, E], and the weights if explicit."""
    bias = bias.to(q.dtype)
    # The fused kernel never forms the weights. It is the faster one, except in bfloat16 on a CPU.
    if not explicit and not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p=rate), None
    scores = (q * q.size(-1) ** -0.5) @ k.contiguous().mT  # [B, H, T, T]
    weights = scores.add_(bias).softmax(-1)
    return dropout(weights, rate) @ v, weights if explicit else None


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width)  # query, key and value in one product
        self.out = nn.Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.up = nn.Linear(config.width, config.feed_forward)
        self.down = nn.Linear(config.feed_forward, config.width)
        self.output_norm = nn.LayerNorm(config.width, config.norm_eps)

    def forward(self, x: Tensor, bias: Tensor, explicit: bool) -> tuple[Tensor, Tensor | None]:
        """[B, T, D] -> [B, T, D], and the attention weights [B, H, T, T] if explicit."""
        rate = self.config.dropout * self.training
        qkv = self.qkv(x).unflatten(-1, (3, self.config.heads, -1))  # [B, T, 3, H, E]
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # [B, H, T, E]
        mixed, weights = attend(q, k, v, bias, self.config.attention_dropout * self.training, explicit)
        x = self.attention_norm(x + dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate))
        x = self.output_norm(x + dropout(self.down(F.gelu(self.up(x))), rate))
        return x, weights


def table(rows: int, width: int) -> nn.Embedding:
    """An embedding of zeros, for a checkpoint to fill. Random rows would only cost time to draw."""
    return nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False)


class Bert(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.words = table(config.vocabulary, config.width)
        self.positions = table(config.positions, config.width)
        self.token_types = table(config.token_types, config.width)
        self.norm = nn.LayerNorm(config.width, config.norm_eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))

    def forward(
        self, ids: Tensor, mask: Tensor | None = None, attention_layers: Sequence[int] = ()
    ) -> Output:
        """ids [B, T] and mask [B, T], True on real tokens -> hidden states [B, T, D]."""
        if ids.size(1) > self.config.max_tokens:
            raise ValueError(f"{ids.size(1)} tokens are more than this model's {self.config.max_tokens}.")
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        if self.config.first_position:  # RoBERTa gives padding no position of its own
            positions = mask.cumsum(1) * mask + self.config.first_position - 1
        else:
            positions = torch.arange(ids.size(1), device=ids.device)
        x = self.words(ids) + self.token_types.weight[0] + self.positions(positions)
        x = dropout(self.norm(x), self.config.dropout * self.training)

        bias = torch.where(mask, 0.0, -1e4)[:, None, None, :]  # [B, 1, 1, T]: nothing attends to padding
        wanted = [range(len(self.layers))[index] for index in attention_layers]  # -1 is the last
        attention = {}
        for index, layer in enumerate(self.layers):
            x, attention[index] = layer(x, bias, explicit=index in wanted)
        return Output(x, [attention[index] for index in wanted])

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load a hub model or a folder: float32, in eval mode."""
        with torch.device("meta"):  # shapes only; the checkpoint's tensors are assigned below
            model = cls(Config.from_published(read_json(fetch(name, "config.json"))))
        published = read_tensors(name)
        state = {}
        for ours, blank in model.state_dict().items():
            theirs = published_names(ours)
            shape = (blank.size(0) // len(theirs), *blank.shape[1:])
            for part in theirs:
                if part not in published or published[part].shape != shape:
                    raise ValueError(
                        f"{name} has no tensor {part} of shape {list(shape)}. Get the model again."
                    )
            state[ours] = torch.cat([published[part] for part in theirs]).float()
        model.load_state_dict(state, assign=True)
        return model.eval()


class Tokenizer:
    """Words -> subword ids, one word at a time, so that word indices and tokens stay aligned."""

    def __init__(self, path: Path) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} is damaged ({error}). Get it again.") from None
        self.backend.no_truncation()  # MiniLM's file cuts and pads to 128
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # a "[SEP]" in the text stays text
        self.cls, self.sep = self.backend.encode("").ids
        self.unknown: int = self.backend.token_to_id("[UNK]") or self.backend.token_to_id("<unk>") or 0
        self.pieces = lru_cache(maxsize=2**16)(self._pieces)

    def _pieces(self, word: str) -> list[int]:
        # Byte-level BPE marks the start of a word by the space before it. An invisible word has no token.
        return self.backend.encode(" " + word, add_special_tokens=False).ids or [self.unknown]

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        return cls(fetch(name, "tokenizer.json"))


# Checkpoints: our name for each module, and the published ones.

PUBLISHED = {
    "words": ["word_embeddings"],
    "positions": ["position_embeddings"],
    "token_types": ["token_type_embeddings"],
    "norm": ["LayerNorm"],
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "output_norm": ["output.LayerNorm"],
}


def published_names(ours: str) -> list[str]:
    """layers.3.up.bias -> [encoder.layer.3.intermediate.dense.bias]"""
    *layer, module, kind = ours.split(".")
    prefix = f"encoder.layer.{layer[1]}" if layer else "embeddings"
    return [f"{prefix}.{theirs}.{kind}" for theirs in PUBLISHED[module]]


def read_tensors(name: str | Path) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, without a task model's prefix and with today's LayerNorm names."""
    try:
        files = set(read_json(fetch(name, "model.safetensors.index.json"))["weight_map"].values())
    except (FileNotFoundError, ConnectionError):  # offline, the cache may not know that there is no index
        files = {"model.safetensors"}
    tensors = {}
    for path in (fetch(name, file) for file in sorted(files)):
        try:
            with safetensors.safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    plain = re.sub(r"^(bert|roberta)\.", "", key)
                    plain = plain.replace(".gamma", ".weight").replace(".beta", ".bias")
                    tensors[plain] = file.get_tensor(key)
        except safetensors.SafetensorError:
            raise ValueError(f"{path} is cut short or damaged. Delete it and get it again.") from None
    return tensors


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
