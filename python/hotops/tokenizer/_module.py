"""The tokenizer as a torch module, over its ATen op."""

from dataclasses import dataclass

import torch

from hotops._private_api import register_fake_class
from hotops.tokenizer._call import CallDefaults
from hotops.tokenizer._inputs import Device, chosen_gpu


@dataclass(eq=False)
class _FakeEngine:
    """The fake object that torch.compile traces with, in place of the C++ tokenizer."""

    cache_bytes: int

    def __len__(self) -> int:
        return 0

    def cache_stats(self, gpu: int | None) -> dict[str, int]:
        raise NotImplementedError("cache_stats can't be compiled")

    def drop_scratches(self) -> None:
        pass

    @classmethod
    def __obj_unflatten__(cls, fields: tuple[tuple[str, int], ...]) -> "_FakeEngine":
        return cls(**dict(fields))


def _fake_tokenize(
    tokenizer: _FakeEngine,
    text: torch.Tensor,
    offsets: torch.Tensor,
    add_special_tokens: bool = True,
    split_special_tokens: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = torch.library.get_ctx().new_dynamic_size()
    return text.new_empty(total, dtype=torch.int32), offsets.new_empty(offsets.shape)


register_fake_class("hotops::_Tokenizer", _FakeEngine)  # type: ignore[arg-type]
torch.library.register_fake("hotops::tokenize", _fake_tokenize)


class TokenizerModule(torch.nn.Module):
    _defaults = CallDefaults()

    def __init__(self, json: bytes, cache_bytes: int, defaults: CallDefaults) -> None:
        super().__init__()
        self._defaults = defaults
        self._engine = torch.classes.hotops._Tokenizer(json, cache_bytes)

    def forward(
        self,
        text: torch.Tensor,
        offsets: torch.Tensor,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Encodes the UTF-8 in each `text[offsets[i] : offsets[i + 1]]`, as `encode_packed`.

        It runs on the tensors' device, which is the CPU or a GPU.
        """
        split_special_tokens = self._defaults.splits_special(split_special_tokens)
        ids, id_offsets = torch.ops.hotops.tokenize(
            self._engine, text, offsets, add_special_tokens, split_special_tokens
        )
        return ids, id_offsets

    def cache_stats(self, device: Device = None) -> dict[str, int]:
        """As `Tokenizer.cache_stats`, for this module's own caches."""
        gpu = chosen_gpu(device)
        return dict(self._engine.cache_stats(gpu.index if gpu else None))
