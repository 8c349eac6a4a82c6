"""The hooks in a whole model that the first release pickled.

Those lack what today's hooks learn from the model, and unpickling gives a hook no access to its
module. So they make today's hooks at the model's first call, and pass each call on to them.
"""

from typing import Any

from hotops._private_api import disable_dynamo
from hotops.ngram._hasher import NGramHasher
from hotops.ngram._transformers.history import Window
from hotops.ngram._transformers.hooks import Arguments, LayerHook, StackHooks
from hotops.ngram._transformers.vocabulary import ModelHasher, id_count


class PickledStackHooks:
    _hooks: StackHooks | None = None

    def before(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self._hooks is None:
            self._hooks = _make_hooks(stack)
        return self._hooks.before(stack, args, kwargs)

    def after(self, stack: Any, args: tuple[Any, ...], output: Any) -> None:
        if self._hooks is not None:
            self._hooks.after(stack, args, output)


def pickled_layer_hook(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    hook: LayerHook = block._engram_hook
    return hook(block, args, kwargs)


@disable_dynamo
def _make_hooks(stack: Any) -> StackHooks:
    blocks = [module for module in stack.modules() if "engram" in dict(module.named_children())]
    for block in blocks:
        block._engram_hook = LayerHook(block, block.engram.embedding.layer_id, branch_dim=2)
        for module in block.engram.modules():
            if isinstance(module, NGramHasher):
                module.__class__ = ModelHasher
    return StackHooks(stack, Window(blocks[0].engram), id_count(stack, stack))
