from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, dtype

def cpu_features() -> list[str]: ...
def set_portable_only(portable: bool, /) -> None: ...
def dense_token_map(json: str, /) -> list[int]: ...
def hashed_token_map(json: str, bits: int, /) -> list[int]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: dtype | None,
    /,
) -> Tensor: ...
def ngram_hash(
    input_ids: Tensor,
    multipliers: Tensor,
    primes: Tensor,
    offsets: Tensor,
    token_map: Tensor | None,
    orders: Sequence[int],
    vocab_size: int,
    pad_id: int,
    cu_seqlens: Tensor | None,
    mask: Tensor | None,
    history: Tensor | None,
    /,
) -> Tensor: ...

class Tokenizer:
    def __init__(self, json: str, cache_bytes: int, /) -> None: ...
    def encode(self, text: str | bytes, add_special: bool, split_special: bool, /) -> list[int]: ...
    def encode_packed(
        self,
        texts: tuple[str | bytes, ...],
        threads: int,
        add_special: bool,
        split_special: bool,
        /,
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
    def decode(self, ids: NDArray[np.int64], skip_special: bool, /) -> str: ...
    def vocab_size(self) -> int: ...
    def token_to_id(self, token: str, /) -> int | None: ...
    def id_to_token(self, id: int, /) -> str | None: ...
