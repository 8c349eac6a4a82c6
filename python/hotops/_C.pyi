from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, type_check_only

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, device, dtype

def cpu_features() -> list[str]: ...
def clear_fp8_weight_cache() -> None: ...
def set_fp8_weight_cache(enabled: bool, /) -> None: ...
def portable_only() -> bool: ...
def set_cluster_limit(blocks: int, /) -> None: ...
def set_portable_only(portable: bool, /) -> None: ...
def set_rebuild_command(command: str, /) -> None: ...
def dense_token_map(json: str | bytes, /) -> list[int]: ...
def hashed_token_map(json: str | bytes, bits: int, /) -> list[int]: ...
def join_chunks(
    buffer: Any, filled: int, chunk: Any, rest: Any, most_rows: int, is_list: bool, /
) -> tuple[int, list[Any]]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: dtype | None,
    /,
) -> Tensor: ...

# As the ops of the same names, with every argument given by position.
def rms_norm(*arguments: Any) -> Tensor: ...
def add_rms_norm(*arguments: Any) -> tuple[Tensor, Tensor]: ...
def add_layer_norm(*arguments: Any) -> tuple[Tensor, Tensor]: ...
def _forking_norm(*arguments: Any) -> tuple[Tensor, Tensor]: ...
def apply_rotary(*arguments: Any) -> tuple[Tensor, Tensor]: ...
def _gated_linear(*arguments: Any) -> Tensor: ...
def sublayer(*arguments: Any) -> list[Tensor]: ...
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
    pad_is_eos: bool,
    /,
) -> Tensor: ...

@type_check_only
class _Pybind11Type(type): ...

class Tokenizer(metaclass=_Pybind11Type):
    def __init__(self, json: str | bytes, cache_bytes: int, /) -> None: ...
    def encode(
        self, text: str | bytes, threads: int, add_special: bool, split_special: bool, /
    ) -> list[int]: ...
    # With `file_lengths`, the file's own truncation and padding apply, as they do in `encode`.
    def encode_packed(
        self,
        texts: tuple[str | bytes, ...],
        threads: int,
        add_special: bool,
        split_special: bool,
        file_lengths: bool,
        /,
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
    def encode_on_gpu(
        self,
        texts: tuple[str | bytes, ...],
        gpu: device,
        threads: int,
        add_special: bool,
        split_special: bool,
        file_lengths: bool,
        /,
    ) -> tuple[Tensor, Tensor]: ...
    def encode_lists(
        self,
        texts: tuple[str | bytes, ...],
        threads: int,
        add_special: bool,
        split_special: bool,
        file_lengths: bool,
        /,
    ) -> list[list[int]]: ...
    # Ids, tokens, offsets in characters and word indices, before any post-processing.
    def trace(
        self, text: str | bytes, split_special: bool, /
    ) -> tuple[list[int], list[str], list[tuple[int, int]], list[int]]: ...
    def decode(self, ids: NDArray[np.int64], skip_special: bool, /) -> str: ...
    def vocab_size(self) -> int: ...
    def vocab(self, with_added: bool, /) -> dict[str, int]: ...
    def token_to_id(self, token: str | bytes, /) -> int | None: ...
    def id_to_token(self, id: int, /) -> str | None: ...
    # The file as JSON without the model's vocab and merges, and with the added tokens' true ids.
    def settings(self) -> str: ...
    # The keys are words, misses, entries, bytes and scratches; summed over the idle scratches.
    def cache_stats(self, gpu: int | None, /) -> dict[str, int]: ...
    def drop_scratches(self) -> None: ...

# For each step that trims offsets, whether it keeps a prefix space. Then the arguments of
# `enable_truncation` and `enable_padding`, which are empty if the file has none.
def parse_post_processor(json: str, /) -> tuple[list[bool], dict[str, Any], dict[str, Any]]: ...

# The fields of each slot of an encoded row: a special token, or a text.
def parse_template(json: str, is_pair: bool, add_special: bool, /) -> list[dict[str, Any]]: ...

class BpeTrainer(metaclass=_Pybind11Type):
    # Not for use from several threads at once.
    def __init__(
        self,
        vocab_size: int,
        special_tokens: Sequence[bytes],
        min_frequency: int,
        threads: int,
        /,
        pattern: str = "",
    ) -> None: ...
    def add(self, texts: tuple[str | bytes, ...], /) -> None: ...
    def max_merges(self) -> int: ...
    # The tokenizer.json. `show` is called at times with the number of merges so far.
    def finish(self, show: Callable[[int], object], /) -> str: ...

# A file's path, the byte at which its elements start, and their number.
_ArrayFile: TypeAlias = tuple[bytes, int, int]

class RunReader(metaclass=_Pybind11Type):
    # A stream is its shards' tokens and offsets, the bytes of a token, the vocabulary's size, its
    # first run, its number of runs, and the runs that it gives an epoch.
    def __init__(
        self,
        streams: Sequence[tuple[Sequence[tuple[_ArrayFile, _ArrayFile]], int, int, int, int, int]],
        run_length: int,
        /,
    ) -> None: ...
    # `places` holds (first, count) pairs. `out` is [3, runs, run_length]. No seed means no shuffle.
    def read(
        self,
        places: Sequence[tuple[int, int]],
        seed: int | None,
        epoch: int,
        out: NDArray[np.int64],
        /,
    ) -> None: ...

class AdamWLists(metaclass=_Pybind11Type):
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    @property
    def params(self) -> list[Tensor]: ...
    grads: list[Tensor]
    @property
    def exp_avgs(self) -> list[Tensor]: ...
    @property
    def exp_avg_sqs(self) -> list[Tensor]: ...
    @property
    def max_exp_avg_sqs(self) -> list[Tensor]: ...
    @property
    def steps(self) -> list[Tensor]: ...
    @property
    def seeds(self) -> list[int]: ...
    @property
    def has_subclasses(self) -> bool: ...
    @staticmethod
    def gather(
        params: Sequence[Tensor],
        first_place: int,
        states: Any,
        amsgrad: bool,
        new_state: Callable[[Tensor, bool], None],
        /,
    ) -> AdamWLists: ...
    @staticmethod
    def gradient_norm(groups: list[AdamWLists], grad_scale: Tensor | None, /) -> Tensor: ...
    # Takes the arguments of the op `_adamw` from `norm` on.
    def update(self, /, *options: Any) -> None: ...
    def __len__(self) -> int: ...
