"""Follows hidden states through ATen's ops, and refuses any op that could mix tokens.

The batch's sizes are primes that no model uses, so a dimension's size tells whether it counts
tokens. Each result must hold every token exactly once. That alone rules out a sum, a slice or a
matmul along the tokens. An op that could mix them and keep the shape is not on the lists.
"""

import math
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from hotops._private_api import ITEM_OP, DispatchMode, map_only


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Besides the ops that torch tags as pointwise.
_ELEMENTWISE = _names(
    "_to_copy copy clone alias detach masked_fill where fill zero native_dropout bernoulli uniform"
    " normal exponential empty_like zeros_like ones_like full_like rand_like randn_like"
    " gelu silu mish softplus log_sigmoid_forward leaky_relu hardtanh floor_divide polar complex"
)
_CHECKED_BY_SHAPE = _names(
    "t transpose permute expand unsqueeze squeeze view_as_real view_as_complex slice select split"
    " split_with_sizes unbind cat stack repeat mm addmm bmm sum mean var var_mean amax amin max min"
    " argmax any all logsumexp linalg_vector_norm native_layer_norm _fused_rms_norm topk glu"
)
# The second argument is the dimension, or the dimensions, along which they work.
_ALONG_A_DIM = _names(
    "_softmax _log_softmax _safe_softmax cumsum sort gather scatter scatter_add index_select flip"
)
_RESHAPES = _names("view _unsafe_view")
_LOOKUPS = _names("embedding index")  # In a table that is their first argument.
_CONSTANTS = _names("empty zeros ones full new_empty new_zeros new_ones new_full")


class MixesTokens(BaseException):
    """Says why padding has to stay. It is no Exception, which the model's code might catch."""


class PerToken(DispatchMode):  # type: ignore[misc]
    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self._count = math.prod(shape)
        self._sizes = {*shape, self._count} - {1}
        self.followed: WeakSet[torch.UntypedStorage] = WeakSet()
        self.in_layer = False
        self.scalars: list[float] = []  # Those that the layers' ops were given.
        self.outside_ops = 0  # How often the code around the layers used hidden states or guessed.

    def follow(self, tensor: Tensor) -> Tensor:
        self.followed.add(tensor.untyped_storage())
        return tensor

    def is_followed(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.followed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") is not None:  # A real tensor of these sizes might fill the memory.
            kwargs = kwargs | {"device": torch.device("meta")}
        name = func.overloadpacket.__name__.removesuffix("_")
        operands = tensors_in((args, kwargs))
        is_elementwise = torch.Tag.pointwise in func.tags or name in _ELEMENTWISE
        if self.in_layer:  # The integers of other ops are sizes.
            kinds = (int, float) if is_elementwise else (float,)
            self.scalars += [each for each in args if type(each) in kinds]
        if name in _CONSTANTS:  # A layer may fill one with hidden states.
            result = func(*args, **kwargs)
            return self.follow(result) if self.in_layer and self._is_whole(result) else result
        if not any(map(self.is_followed, operands)):
            if name == ITEM_OP and not self.in_layer:
                self.outside_ops += 1
                return False if args[0].dtype == torch.bool else 0  # Meta tensors have no values.
            return func(*args, **kwargs)

        self.outside_ops += not self.in_layer
        if self.in_layer or not is_elementwise:
            others = [each for each in operands if not self.is_followed(each)]
            if any(self._token_dims(each) for each in others):
                raise MixesTokens(f"{name} depends on a token's place in the batch")
        if not (is_elementwise or self._is_allowed(name, args, kwargs)):
            raise MixesTokens(f"{name} may mix tokens")
        result = func(*args, **kwargs)
        for each in tensors_in(result):
            if not self._is_whole(each) or (
                name in _RESHAPES and self._inner_size(each) != self._inner_size(args[0])
            ):
                raise MixesTokens(f"{name} works along the tokens")
            self.follow(each)
        return result

    def _is_allowed(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if name in _ALONG_A_DIM:
            dims = args[1] if len(args) > 1 else kwargs.get("dim", -1)
            sizes = [args[0].shape[at] for at in (dims if isinstance(dims, list) else [dims])]
            return self._sizes.isdisjoint(sizes)
        if name in _LOOKUPS:
            return not self.is_followed(args[0])
        if name == "constant_pad_nd":
            return len(args[1]) == 2 and args[0].shape[-1] not in self._sizes
        return name in _CHECKED_BY_SHAPE or name in _RESHAPES

    def _token_dims(self, tensor: Tensor) -> list[int]:
        return [at for at, size in enumerate(tensor.shape) if size in self._sizes]

    def _is_whole(self, tensor: Tensor) -> bool:
        return math.prod(tensor.shape[at] for at in self._token_dims(tensor)) == self._count

    def _inner_size(self, tensor: Tensor) -> int:
        """How many elements follow the last dimension of tokens. A reshape has to keep that."""
        return math.prod(tensor.shape[self._token_dims(tensor)[-1] + 1 :])


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_only(Tensor, found.append, tree)
    return found
