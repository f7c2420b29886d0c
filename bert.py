"""BERT (Devlin et al., 2019) and RoBERTa (Liu et al., 2019), with their attention on request.

    model = Bert.from_pretrained("google-bert/bert-base-uncased")
    out = model(ids, mask, attention_layers=[-1])   # out.hidden [B, T, D], out.attention[0] [B, H, T, T]

The two are one architecture. They differ in their tokenizer and in where positions start.
Bert.forward, Layer.forward and attend tell the whole story. The rest makes ids and opens checkpoints.

Axes: B sequences, T tokens, D width, H heads, E = D / H the width of a head.
"""

if __name__ == "__main__":
    from eventlens.viewer import main

    raise SystemExit(main())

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
from numpy.typing import NDArray
from torch import Tensor, nn

type Layers = Sequence[int]
type Attended = tuple[Tensor, Tensor | None]  # an output, and the attention weights if they were asked for


class InputError(ValueError):
    """The user's to mend, and no bug: a command shows its message without a traceback."""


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
            raise InputError(f"The model_type in config.json is {kind or 'missing'}. Choose bert or roberta.")
        if config.get("quantization_config"):
            raise InputError("This model is quantised. Choose its unquantised original.")
        assumed = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
        for key, usual in assumed.items():
            if config.get(key, usual) != usual:
                raise InputError(f"This model has {key}={config[key]}. Choose one with {key}={usual}.")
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
            raise InputError(f"The model's config.json lacks {key}. Get the model again.") from None


@dataclass
class Output:
    hidden: Tensor  # [B, T, D]
    attention: list[Tensor]  # [B, H, query, key] for each layer asked for, before dropout


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rate: float, explicit: bool) -> Attended:
    """softmax(q k / sqrt(E) + bias) v: three [B, H, T, E] -> [B, H, T, E], and the weights if explicit."""
    bias = bias.to(q.dtype)
    # The fused kernel never forms the weights. It is slower in bfloat16 on a CPU, and has no dropout on MPS.
    if not explicit and not rate and not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, bias), None
    scores = (q * q.size(-1) ** -0.5) @ k.contiguous().mT  # [B, H, T, T]
    weights = scores.add_(bias).softmax(-1)
    return F.dropout(weights, rate) @ v, weights if explicit else None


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

    def forward(self, x: Tensor, bias: Tensor, explicit: bool) -> Attended:
        """[B, T, D] -> [B, T, D], and the attention weights [B, H, T, T] if explicit."""
        rate = self.config.dropout * self.training
        qkv = self.qkv(x).unflatten(-1, (3, self.config.heads, -1))  # [B, T, 3, H, E]
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # [B, H, T, E]
        mixed, weights = attend(q, k, v, bias, self.config.attention_dropout * self.training, explicit)
        x = self.attention_norm(x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate))
        x = self.output_norm(x + F.dropout(self.down(F.gelu(self.up(x))), rate))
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

    def forward(self, ids: Tensor, mask: Tensor | None = None, attention_layers: Layers = ()) -> Output:
        """ids [B, T] and mask [B, T], True on real tokens -> hidden states [B, T, D]."""
        if ids.size(1) > self.config.max_tokens:
            raise InputError(f"{ids.size(1)} tokens are more than this model's {self.config.max_tokens}.")
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        if self.config.first_position:  # RoBERTa gives padding no position of its own
            positions = mask.cumsum(1) * mask + self.config.first_position - 1
        else:
            positions = torch.arange(ids.size(1), device=ids.device)
        x = self.words(ids) + self.token_types.weight[0] + self.positions(positions)
        x = F.dropout(self.norm(x), self.config.dropout * self.training)

        bias = torch.where(mask, 0.0, -1e4)[:, None, None, :]  # [B, 1, 1, T]: nothing attends to padding
        wanted = [range(len(self.layers))[index] for index in attention_layers]  # -1 is the last
        attention = {}
        for index, layer in enumerate(self.layers):
            x, attention[index] = layer(x, bias, explicit=index in wanted)
        return Output(x, [attention[index] for index in wanted])

    def attention(self, tokenizer: Tokenizer, text: str) -> tuple[list[str], NDArray[Any]]:
        """A text's tokens as strings, and all its attention [layer, head, query, key] in NumPy."""
        tokens = tokenizer.backend.encode(text)
        if max(tokens.ids) >= self.config.vocabulary:
            raise InputError("The tokenizer has ids past the model's word table. Use the model's own.")
        out = self(torch.tensor([tokens.ids], device=self.norm.weight.device), None, range(len(self.layers)))
        strings = [text[a:b] or token for token, (a, b) in zip(tokens.tokens, tokens.offsets, strict=True)]
        return strings, torch.cat(out.attention).float().numpy(force=True)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load a hub model or a folder: float32, in eval mode, with gradients off."""
        with torch.device("meta"):  # shapes only; the checkpoint's tensors are assigned below
            model = cls(Config.from_published(read_json(fetch(name, "config.json"))))
        published = read_tensors(name)
        state = {}
        for ours, blank in model.state_dict().items():
            *layer, module, kind = ours.split(".")  # layers.3.up.bias
            prefix = f"encoder.layer.{layer[1]}" if layer else "embeddings"
            theirs = [f"{prefix}.{part}.{kind}" for part in PUBLISHED[module]]
            shape = (blank.size(0) // len(theirs), *blank.shape[1:])
            for part in theirs:
                if part not in published or published[part].shape != shape:
                    raise InputError(f"{name} has no tensor {part} of shape {list(shape)}. Get it again.")
            state[ours] = torch.cat([published[part] for part in theirs]).float()
        model.load_state_dict(state, assign=True)
        return model.eval().requires_grad_(False)


class Tokenizer:
    """Words -> subword ids, one word at a time, so that word indices and tokens stay aligned."""

    def __init__(self, path: Path) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path} is damaged ({error}). Get it again.") from None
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
        settings = read_json(find(name, "tokenizer_config.json", not find(name, "tokenizer.json", False)))
        tokenizer = cls(fetch(name, "tokenizer.json"))
        normalizer = tokenizer.backend.normalizer
        if "do_lower_case" in settings and isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
            normalizer.lowercase = settings["do_lower_case"]  # it wins in transformers too
        return tokenizer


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


def read_tensors(name: str | Path) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, without a task model's prefix and with today's LayerNorm names."""
    tensors = {}
    for path in weight_files(name):
        try:
            with safetensors.safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    plain = re.sub(r"^(bert|roberta)\.", "", key)
                    plain = plain.replace(".gamma", ".weight").replace(".beta", ".bias")
                    tensors[plain] = file.get_tensor(key)
        except safetensors.SafetensorError:
            raise InputError(f"{path} is cut short or damaged. Delete it and get it again.") from None
    return tensors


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
