"""The tokenizer as a torch module, over its ATen op."""

import torch


class TokenizerModule(torch.nn.Module):
    def __init__(self, json: str, cache_bytes: int) -> None:
        super().__init__()
        self._engine = torch.classes.hotops._Tokenizer(json, cache_bytes)

    def forward(
        self,
        text: torch.Tensor,
        offsets: torch.Tensor,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Encodes the UTF-8 in each `text[offsets[i] : offsets[i + 1]]`, as `encode_packed`."""
        ids, id_offsets = torch.ops.hotops.tokenize(
            self._engine, text, offsets, add_special_tokens, split_special_tokens
        )
        return ids, id_offsets
