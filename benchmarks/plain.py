"""The baselines: each paper's procedure written the plain way, on transformers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from data import Document, Event, Ontology
from eventlens.probe.settings import PROMPTS

WINDOW = 600  # words, as the released code cuts WikiEvents


class PlainSCPRG(nn.Module):
    """Eager attention, and a dense head over every subword span, with one pooling as in the released code."""

    def __init__(self, name: str, ontology: Ontology) -> None:
        super().__init__()
        self.tokenizer, self.ontology = transformers.AutoTokenizer.from_pretrained(name), ontology
        self.encoder = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
        d, roles = self.encoder.config.hidden_size, {role for roles in ontology.values() for role in roles}
        self.labels = {role: index for index, role in enumerate(sorted(roles), start=1)}
        self.w_start, self.w_end, self.w4, self.w5 = (
            nn.Linear(d, d),
            nn.Linear(d, d),
            nn.Linear(d, 1),
            nn.Linear(d, 1),
        )
        self.w1, self.w2, self.w3 = (nn.Linear(2 * d, d) for _ in range(3))
        self.w_s, self.length = nn.Linear(3 * d, d), nn.Embedding(8, 64)
        self.ffn = nn.Sequential(
            nn.Linear(5 * d + 64, d), nn.GELU(), nn.Dropout(0.1), nn.Linear(d, 1 + len(roles))
        )

    def example(self, document: Document, event: Event) -> dict[str, Tensor]:
        offset = max(0, min(event.trigger[0] - WINDOW // 2, len(document.words) - WINDOW))
        words = document.words[offset : offset + WINDOW]
        marker = self.tokenizer.mask_token
        prompt = [
            part
            for name in [event.type, *self.ontology.get(event.type, [])]
            for part in (marker, name, marker)
        ]
        encoding = self.tokenizer(
            words, prompt, is_split_into_words=True, truncation="only_first", max_length=1024
        )
        word_of = [
            offset + w
            for w, side in zip(encoding.word_ids(), encoding.sequence_ids(), strict=True)
            if side == 0
        ]
        marks = {",", "!", "?", ":"} | ({"."} if document.format == "rams" else set())
        gold, spans = {a.span: self.labels.get(a.role, 0) for a in event.arguments}, []
        for i, first in enumerate(word_of):
            for j, last in enumerate(word_of[i : i + 8], start=i):
                if document.words[last] in marks or document.sentence[last] != document.sentence[first]:
                    break
                spans.append([1 + i, 1 + j, gold.get((first, last + 1), 0)])
        trigger = 1 + word_of.index(event.trigger[0])
        return {
            "ids": torch.tensor(encoding.input_ids),
            "spans": torch.tensor(spans),
            "trigger": torch.tensor([trigger]),
        }

    def encode(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Past 512 tokens, the mean of a window at each end."""
        T = ids.size(1)
        hidden, attention, visits = 0, 0, torch.zeros(T, 1, device=ids.device)
        for start in sorted({0, max(0, T - 512)}):
            part, rest = ids[:, start : start + 512], max(0, T - 512 - start)
            out = self.encoder(part, attention_mask=part != 0, output_attentions=True)
            hidden = hidden + F.pad(out.last_hidden_state, (0, 0, start, rest))
            attention = attention + F.pad(out.attentions[-1], (start, rest, start, rest))
            visits[start : start + 512] += 1
        return hidden / visits, attention / visits

    def forward(self, examples: Sequence[dict[str, Tensor]]) -> tuple[Tensor, Tensor]:
        """Each span's label, and the loss."""
        ids, spans, trigger = (
            pad_sequence([e[key] for e in examples], batch_first=True) for key in examples[0]
        )
        ids, spans, trigger = (x.to(self.length.weight.device) for x in (ids, spans, trigger))
        first, last, labels = spans.unbind(-1)
        hidden, attention = self.encode(ids)  # [B, T, D], [B, H, T, T]
        each, position = torch.arange(len(ids))[:, None], torch.arange(ids.size(1), device=ids.device)
        inside = (position >= first[..., None]) & (position <= last[..., None])
        mean = inside / inside.sum(-1, keepdim=True)
        by_token = attention.transpose(1, 2)  # [B, T, H, T]

        def pool(rows: Tensor, values: Tensor) -> Tensor:
            p = (rows * by_token[each, trigger]).mean(2)
            return p / (p.sum(-1, keepdim=True) + 1e-5) @ values

        start, end = self.w_start(hidden), self.w_end(hidden)
        clues = pool(torch.einsum("bst,bthk->bshk", mean, by_token), hidden)
        s = self.w1(torch.cat([mean @ hidden, clues], -1)).tanh()
        left = self.w2(torch.cat([start[each, first], pool(by_token[each, first], start)], -1)).tanh()
        right = self.w3(torch.cat([end[each, last], pool(by_token[each, last], end)], -1)).tanh()
        s = self.w_s(torch.cat([left, s, right], -1))
        t, e = hidden[each, trigger].expand_as(s), hidden[:, :1].expand_as(s)
        logits = self.ffn(torch.cat([s, t, (t - s).abs(), t * s, e, self.length(last - first)], -1)).float()

        log_p = -F.cross_entropy(logits.mT, labels, reduction="none")
        loss = -(torch.where(labels > 0, 10, 1) * (1 - log_p.exp()) ** 2 * log_p * (first > 0)).sum()
        for edge, at in [(self.w4(start), first), (self.w5(end), last)]:
            target = torch.zeros_like(ids).scatter_add(1, at, labels) > 0
            loss = loss + 0.1 * F.binary_cross_entropy_with_logits(
                edge[..., 0].float(), target.float(), reduction="sum"
            )
        return logits.argmax(-1), loss


@torch.inference_mode()
def study(
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerBase,
    story: str,
    lookup: int | None,
) -> int:
    """Generate each reply, then read it all again with attention kept. Gives the number of reply tokens."""
    replied = 0
    for prompt in PROMPTS.values():
        messages = [
            {"role": role, "content": text.replace("{story}", story)} for role, text in prompt.items()
        ]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        model.set_attn_implementation("sdpa")  # transformers at its best; only the second pass needs eager
        whole = model.generate(
            ids.to(model.device), max_new_tokens=ids.size(1), do_sample=False, prompt_lookup_num_tokens=lookup
        )
        model.set_attn_implementation("eager")
        torch.stack([layer[0].sum(1) for layer in model(whole, output_attentions=True).attentions]).cpu()
        replied += whole.size(1) - ids.size(1)
    return replied
