"""Every private name of torch and transformers that hotops relies on.

Any release may change these. tests/python/test_private_api.py has a test for each, and fails if
another module uses one. Importing this module imports neither transformers nor torch's compiler.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._library import fake_class_registry
from torch.nn import _reduction
from torch.nn.modules import module as _module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

# Private names that our subclasses override, and that must therefore appear in other modules.
OVERRIDDEN_NAMES = ("_apply", "_load_from_state_dict", "_step_supports_amp_scaling")


# Tensors and autograd


def tensor_version(tensor: Tensor) -> int:
    """How often the tensor, or a view of the same base, has been changed in place."""
    return tensor._version


def assert_async(condition: Tensor, message: str) -> None:
    """Asserts on the tensor's device, without waiting for it."""
    torch._assert_async(condition, message)


def mark_as_parameter(tensor: Any) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    tensor._is_param = True


def is_registered_op(function: object) -> bool:
    """Whether it comes from `torch.ops`."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_graph_retained() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined, no-any-return]


def is_in_func_transform() -> bool:
    """Whether the caller runs under `torch.func.grad`, `vmap` or the like."""
    return torch._C._are_functorch_transforms_active()


def is_sole_storage_owner(tensor: Tensor) -> bool:
    """Whether no other tensor, array or process can reach this tensor's memory."""
    storage = tensor.untyped_storage()
    # torch can't resize memory that it borrowed, or that it has lent to NumPy.
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return False
    del storage
    return _storage_references(tensor) == _storage_references(torch.empty(1, device="cpu"))


def _storage_references(tensor: Tensor) -> tuple[int, int]:
    """The C++ and Python reference counts. Those of a sole owner differ between versions."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


# Sparse tensors. The public accessors refuse one that is not coalesced.

sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
sparse_values: Callable[[Tensor], Tensor] = Tensor._values
sparse_nnz: Callable[[Tensor], int] = Tensor._nnz
# torch.sparse_coo_tensor would warn about invariants, even when told not to check them.
unchecked_sparse_coo_tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors


# Modules. Reading their tables is faster than `Module.__getattr__`, and runs no parametrization.


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, Any]:
    return module._buffers


def replace_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    """`buffers()` and `state_dict()` read the table by `items()`, and attribute access by index."""
    module._buffers = buffers


def submodules(module: nn.Module) -> Mapping[str, Any]:
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module would run a hook, of its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def output_hooks(module: nn.Module) -> list[Any]:
    """The hooks that would see the module's output or its gradient, global ones included."""
    return [
        *module._forward_hooks.values(),
        *module._backward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *_module._global_forward_hooks.values(),
        *_module._global_backward_hooks.values(),
        *_module._global_backward_pre_hooks.values(),
    ]


# torch.nn.functional's deprecated arguments. Both functions warn.

implicit_softmax_dim: Callable[[str, int, int], int] = nn.functional._get_softmax_dim  # type: ignore[attr-defined]
legacy_reduction = _reduction.legacy_get_string


# Optimizers


def supports_amp_scaling(optimizer: Optimizer) -> bool:
    """Whether `GradScaler` leaves it to the optimizer's step to unscale the gradients."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def optimizer_hooks(optimizer: Optimizer, kind: str) -> Iterable[Callable[..., Any]]:
    """What `optimizer.register_<kind>_hook` registered, for a kind such as "state_dict_pre"."""
    hooks: Mapping[int, Callable[..., Any]] = getattr(optimizer, f"_optimizer_{kind}_hooks")
    return hooks.values()


# The compiler

# As `torch.compiler.disable`, which imports the compiler at once. That takes a second.
disable_dynamo = _disable_dynamo
register_fake_class = fake_class_registry.register_fake_class


def is_under_compile() -> bool:
    """Whether the caller is inside `torch.compile`, even in a frame that runs eagerly."""
    return (
        torch.compiler.is_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )


def is_exporting() -> bool:
    """In torch 2.11 the compiler takes `torch.compiler.is_exporting()` to be always true."""
    return torch.compiler._is_exporting_flag


def register_inductor_fallback(overload: Any) -> None:
    """Tells Inductor, if it has been imported, to call the op as it is."""
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is not None and overload not in lowering.lowerings:
        lowering.make_fallback(overload, layout_constraint=lowering.constrain_to_fake_tensors)


# Distributed training


def default_process_group() -> "dist.ProcessGroup":
    """Raises if there is none."""
    return dist.distributed_c10d._get_default_group()


def is_strided_shard(placement: object) -> bool:
    """Whether it is a shard in several runs, as flattening a sharded dim can give."""
    from torch.distributed.tensor import placement_types  # Slow to import.

    return isinstance(placement, placement_types._StridedShard)


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module


def ddp_reduced_parameters(wrapper: DistributedDataParallel) -> Sequence[Tensor]:
    return wrapper._module_parameters


def ignore_in_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Adds to the parameters and buffers that DDP will neither broadcast nor reduce."""
    ignored = sorted({*names, *getattr(model, "_ddp_params_and_buffers_to_ignore", ())})
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)  # type: ignore[no-untyped-call]


def is_ignored_in_ddp(tensor: Tensor) -> bool:
    return hasattr(tensor, "_ddp_ignored")


def is_fsdp_managed(module: nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


# transformers

# The attribute that `from_pretrained` sets on each tensor that it loads, and then on each module.
HF_INITIALIZED = "_is_hf_initialized"
# Where `ForCausalLMLoss` and the `fixed_cross_entropy` that it calls are defined.
HF_LOSS_MODULE = "transformers.loss.loss_utils"


def attention_implementation(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def loss_function_getter() -> Callable[[Any], Any]:
    """Makes a function that returns `model.loss_function`, and that torch.compile can trace.

    For a model without a loss type, such as GPT-2, the property logs a warning and so breaks the
    graph. While compiling, this looks up what the property would return.
    """
    from transformers import modeling_utils

    getter = getattr(modeling_utils.PreTrainedModel.loss_function, "fget", None)
    is_stock = getattr(getter, "__globals__", None) is vars(modeling_utils)
    stock_property = modeling_utils.PreTrainedModel.loss_function if is_stock else None

    def loss_function(model: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            and model.loss_type is None
            and type(model).loss_function is stock_property
            and not hasattr(model, "_loss_function")
        ):
            return modeling_utils.LOSS_MAPPING["ForCausalLM"]  # type: ignore[attr-defined]
        return model.loss_function

    return loss_function


def checkpoint_function(layer: nn.Module) -> Any:
    """What runs the layer under gradient checkpointing, or None if that was never enabled."""
    return vars(layer).get("_gradient_checkpointing_func")


def set_checkpoint_function(layer: Any, function: Callable[..., Any]) -> None:
    layer._gradient_checkpointing_func = function


def set_backend_tokenizer(tokenizer: Any, backend: object) -> None:
    """`tokenizer.backend_tokenizer` has no setter."""
    tokenizer._tokenizer = backend


# PEFT

# A tuner's method that takes (model, config, adapter_name), and runs before its first injection.
PEFT_PRE_INJECTION = "_pre_injection_hook"
