"""SDXL's two tokenizers and two text encoders, for captions of any length."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from ..errors import TrainingError
from ..files import hash_values

CHUNK = 75  # CLIP reads 77 tokens, two of which mark the start and the end.
ESCAPED_BRACKET = re.compile(r"\\([()])")  # In a prompt for ComfyUI or A1111, a bare bracket would give a weight.


class Text(NamedTuple):
    states: Tensor  # [batch, 77 * chunks, width], for cross-attention
    pooled: Tensor  # [batch, width], added to the time embedding

    def kept(self, keep: Tensor) -> "Text":
        """Zeros for the samples where `keep` is False: what SDXL's pipelines use for "no prompt"."""
        return Text(self.states * keep.view(-1, 1, 1), self.pooled * keep.view(-1, 1))


def chunks_for(token_count: int) -> int:
    return max(1, math.ceil(token_count / CHUNK))


class Tokenizers:
    """SDXL's two tokenizers. With `repeats_chunks`, a caption fills spare chunks with copies of itself, not padding."""

    def __init__(
        self,
        folders: Sequence[Path],
        *,
        like_comfyui: bool = False,
        keeps_backslashes: bool = False,
        merges_chunks: bool = False,
        repeats_chunks: bool = False,
    ) -> None:
        for folder in folders:
            if not (folder / "tokenizer.json").exists() and not (folder / "vocab.json").exists():
                raise TrainingError(f"{folder} holds no tokenizer")
        self.pair = [transformers.CLIPTokenizer.from_pretrained(folder) for folder in folders]
        # Both have one vocabulary, but the second's pad token is `!`, so it cuts that out of the text as padding.
        self.readers = [self.pair[0], self.pair[0]] if like_comfyui else self.pair
        self.keeps_backslashes = keeps_backslashes
        self.merges_chunks = merges_chunks
        self.repeats_chunks = repeats_chunks and not merges_chunks  # Merged copies would lack their marks.
        self.new_words: dict[str, list[str]] = {}
        self.start_ids: list[list[int]] = []  # For each tokenizer, the tokens from which the new ones start.
        self.is_in_use = False  # Captions have been encoded, so the vocabulary is final.

    def fingerprint(self) -> str:
        """Hash all that a caption's tokens depend on."""
        states = [json.loads(tokenizer.backend_tokenizer.to_str()) for tokenizer in self.readers]
        rules = [state | {"padding": None, "truncation": None} for state in states]  # Each call sets these two.
        special_tokens = [tokenizer.special_tokens_map for tokenizer in self.pair]
        return hash_values(rules, special_tokens, self.new_words, self.keeps_backslashes, self.repeats_chunks)

    def _ids(self, tokenizer: Any, caption: str) -> list[int]:
        """Tokenize a caption. Wherever a new word is found, in any letter case, all of that word's vectors follow."""
        if not self.keeps_backslashes:
            caption = ESCAPED_BRACKET.sub(r"\1", caption)
        ids = tokenizer(caption, add_special_tokens=False, verbose=False).input_ids
        new_word_ids = [tokenizer.convert_tokens_to_ids(tokens) for tokens in self.new_words.values()]
        by_first_id = {word_ids[0]: word_ids for word_ids in new_word_ids}
        expanded = []
        for token_id in ids:
            expanded += by_first_id.get(token_id, [token_id])
        return expanded

    def end_of(self, word: str, caption: str) -> int | None:
        """How many of the caption's tokens it takes to reach the last of a new word's vectors."""
        tokenizer = self.pair[0]
        ids = self._ids(tokenizer, caption)
        last = tokenizer.convert_tokens_to_ids(self.new_words[word][-1])
        return ids.index(last) + 1 if last in ids else None

    def ids(self, caption: str) -> list[list[int]]:
        return [self._ids(tokenizer, caption) for tokenizer in self.readers]

    def length(self, caption: str) -> int:
        return max(map(len, self.ids(caption)))

    def chunks(self, caption: str) -> int:
        return chunks_for(self.length(caption))

    def common_chunks(self, captions: Sequence[str]) -> int:
        """The fewest chunks that each of the captions can fill."""
        counts = [self.chunks(caption) for caption in captions]
        return math.lcm(*counts) if self.repeats_chunks else max(counts)

    def __call__(self, caption: str, chunks: int) -> Tensor:
        """Return the caption's tokens as [2 tokenizers, chunks, 77]. What does not fit is cut."""
        both_ids = self.ids(caption)
        needed = chunks_for(max(map(len, both_ids)))
        copies = chunks // needed if self.repeats_chunks and chunks % needed == 0 else 1
        rows = []
        for tokenizer, ids in zip(self.pair, both_ids, strict=True):
            for start in range(0, chunks // copies * CHUNK, CHUNK):
                row = [tokenizer.bos_token_id, *ids[start : start + CHUNK], tokenizer.eos_token_id]
                padding = [tokenizer.pad_token_id] * (CHUNK + 2 - len(row))
                rows.append(row + padding)
        return torch.tensor(rows).view(2, -1, CHUNK + 2).repeat(1, copies, 1)

    def _is_in_vocabulary(self, token: str) -> bool:
        return len(self.pair[0].tokenize(token)) == 1

    def add_words(self, words: Sequence[str], start_text: str) -> None:
        """Each word becomes as many new tokens as `start_text` has, named as `load_textual_inversion` names them."""
        if self.is_in_use:
            raise TrainingError("call base.add_tokens before data.encode(), which checks and encodes the captions")
        self.start_ids = self.ids(start_text)
        vectors = min(len(ids) for ids in self.start_ids)
        if vectors == 0:
            raise TrainingError("--new_token_init must not be empty")
        for word in words:
            tokens = [word, *(f"{word}_{i}" for i in range(1, vectors))]
            is_one_word = word.split() == [word]
            if not is_one_word or any(self._is_in_vocabulary(token) for token in tokens):
                raise TrainingError(
                    f"--new_tokens {word!r} must be one word that the model does not know yet, such as <toy>"
                )
            for tokenizer in self.pair:
                tokenizer.add_tokens(tokens)
            self.new_words[word] = tokens


class ExtendedEmbedding(nn.Module):
    """A frozen table and a few trainable rows, so that the optimizer sees only those rows."""

    def __init__(self, table: nn.Module, first_new_id: int, start: Tensor) -> None:
        super().__init__()
        self.table = table
        self.first_new_id = first_new_id
        self.new_rows = nn.Parameter(start.float())

    def forward(self, ids: Tensor) -> Tensor:
        is_new = ids >= self.first_new_id
        old = self.table(ids.masked_fill(is_new, 0))
        new = F.embedding((ids - self.first_new_id).clamp(min=0), self.new_rows).to(old.dtype)
        return torch.where(is_new[..., None], new, old)


def _transformer(encoder: Any) -> Any:
    return getattr(encoder, "text_model", encoder)


class TextEncoders(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module, tokenizers: Tokenizers) -> None:
        super().__init__()
        self.text_encoder = first
        self.text_encoder_2 = second
        self.tokenizers = tokenizers
        # SDXL's config makes CLIP pool at the highest token id, which is no longer the end once tokens are added.
        _transformer(second).eos_token_id = tokenizers.pair[1].eos_token_id

    def forward(self, tokens: Tensor) -> Text:
        """Encode tokens of shape [batch, 2, chunks, 77], each chunk alone. The pooled output is the first chunk's."""
        count, _, chunks, _ = tokens.shape
        first = self.text_encoder(tokens[:, 0].flatten(0, 1), output_hidden_states=True)
        second = self.text_encoder_2(tokens[:, 1].flatten(0, 1), output_hidden_states=True)
        states = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        states = states.view(count, chunks, -1, states.shape[-1])
        if self.tokenizers.merges_chunks:  # Keep only the first chunk's start mark and the last one's end mark.
            states = torch.cat([states[:, 0, :1], states[:, :, 1:-1].flatten(1, 2), states[:, -1, -1:]], dim=1)
        return Text(states.flatten(1, -2), second.text_embeds[::chunks])

    def freeze_unused(self) -> None:
        """Freeze the first encoder's last layer, which SDXL does not read. DDP would wait for its gradients."""
        transformer = _transformer(self.text_encoder)
        transformer.encoder.layers[-1].requires_grad_(False)
        transformer.final_layer_norm.requires_grad_(False)

    def add_new_rows(self) -> None:
        """Add trainable embeddings for the tokenizers' new words."""
        tokenizers = self.tokenizers
        word, tokens = next(iter(tokenizers.new_words.items()))
        for encoder, tokenizer, ids in zip(self.children(), tokenizers.pair, tokenizers.start_ids, strict=True):
            embeddings = _transformer(encoder).embeddings
            table = embeddings.token_embedding
            start = table.weight[ids[: len(tokens)]].detach().repeat(len(tokenizers.new_words), 1)
            embeddings.token_embedding = ExtendedEmbedding(table, tokenizer.convert_tokens_to_ids(word), start)

    def new_rows(self) -> list[nn.Parameter]:
        """Return the new words' embeddings: one table for each encoder, or none."""
        return [module.new_rows for module in self.modules() if isinstance(module, ExtendedEmbedding)]

    def new_embeddings(self) -> dict[str, dict[str, Tensor]]:
        """For each new word, its vectors under the names that ComfyUI and A1111 expect."""
        words = self.tokenizers.new_words
        rows = [table.chunk(len(words)) for table in self.new_rows()]  # By encoder, then by word.
        if not rows:
            return {}
        return {word: {"clip_l": rows[0][i], "clip_g": rows[1][i]} for i, word in enumerate(words)}
