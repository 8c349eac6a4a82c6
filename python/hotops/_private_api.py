"""Every private name of torch and transformers that hotops relies on.

Any release may change these. tests/python/test_private_api.py has a test for each, and fails if
another module uses one. Importing this module imports neither transformers nor torch's compiler.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CellType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._library import fake_class_registry
from torch.nn import _reduction
from torch.nn.modules import module as _module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

_Function = TypeVar("_Function", bound=Callable[..., Any])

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


# As a subclass's `__torch_function__`, it makes ops treat the subclass as a plain tensor.
disabled_torch_function: Any = torch._C._disabled_torch_function_impl


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def active_checkpoint() -> object | None:
    """Stands for the non-reentrant checkpoint that is running, in its first run and its second."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = hooks and getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells: dict[str, CellType] = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return cast(object, cells["frame"].cell_contents)
    return cells["target_frame_ref"].cell_contents() if "target_frame_ref" in cells else None


def autograd_modes() -> object:
    """Compares unequal across a `no_grad` or `autocast` block, or the start of a checkpoint."""
    return (
        torch.is_grad_enabled(),
        torch._C._is_any_autocast_enabled() and torch.get_autocast_dtype("cuda"),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
    )


def has_modes() -> bool:
    """Whether a dispatch mode or a function mode is active, other than that of a default device."""
    if torch._C._len_torch_dispatch_stack():
        return True
    if not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(type(mode) is not DeviceContext for mode in modes)


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_graph_retained() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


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


# Tensor subclasses and modes

DispatchMode: Any = _python_dispatch.TorchDispatchMode
ITEM_OP = "_local_scalar_dense"  # What a mode sees of `Tensor.item`.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_subclass_dispatch: Callable[[], Any] = torch._C._DisableTorchDispatch
map_only: Callable[..., Any] = _pytree.tree_map_only
# The view that `reshape` takes of its own copy.
unsafe_view = torch.ops.aten._unsafe_view.default


def make_wrapper_tensor(cls: Any, layout: Tensor, device: torch.device) -> Any:
    """A tensor of class `cls` that is laid out as `layout`, but has no memory."""
    shape, strides, offset = layout.shape, layout.stride(), layout.storage_offset()
    tensor = Tensor._make_wrapper_subclass(
        cls, shape, strides, offset, dtype=layout.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def saved_tensor_hooks() -> object:
    """The innermost pair of hooks, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_autograd_function() -> bool:
    """Whether the forward of a custom `torch.autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_make_fx() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


# Attention


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor | None,
    longest: int,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """Causal attention on [rows, tokens, heads, size], or with `bounds` on [tokens, heads, size].

    `torch.nn.attention.varlen` has no dropout, and takes several times the host time.
    """
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        *(query, key, value, bounds, bounds, longest, longest, dropout, True, False),
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]
    return output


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


def stored_member(module: nn.Module, name: str) -> Any:
    """A parameter, child, buffer or plain attribute, or None."""
    if name in module._parameters:
        return module._parameters[name]
    if name in module._modules:
        return module._modules[name]
    return module._buffers[name] if name in module._buffers else module.__dict__.get(name)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module would run a hook, of its own or a global one."""
    return has_global_hooks() or has_own_hooks(module)


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def own_hooks(module: nn.Module) -> list[Any]:
    """The module's forward and backward hooks, and their pre-hooks."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    if not (before or after or module._backward_hooks or module._backward_pre_hooks):
        return []
    tables = before, after, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def is_compiled_module(module: nn.Module) -> bool:
    """Whether it is the result of `torch.compile`, or has had its `compile` called."""
    return "_compiled_call_impl" in module.__dict__ or "_orig_mod" in module._modules


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made it."""
    return "_is_replica" in module.__dict__


def has_own_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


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


def constant_under_compile(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which imports the compiler at once."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_under_compile() -> bool:
    """Whether the caller is inside `torch.compile`, even in a frame that runs eagerly."""
    return (
        torch.compiler.is_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )


def is_exporting() -> bool:
    """In torch 2.11 the compiler takes `torch.compiler.is_exporting()` to be always true."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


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


def is_fsdp1_shard(parameter: Tensor) -> bool:
    """`FullyShardedDataParallel` gives an optimizer plain tensors that are one rank's part."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def is_fsdp_managed(module: nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


# transformers

# The attribute that `from_pretrained` sets on each tensor that it loads, and then on each module.
HF_INITIALIZED = "_is_hf_initialized"
# Where `ForCausalLMLoss` and the `fixed_cross_entropy` that it calls are defined.
HF_LOSS_MODULE = "transformers.loss.loss_utils"
# How `from_pretrained` loads weights: two functions of `modeling_utils` that take (model,
# state_dict, ...), and in newer versions a model's method that takes a folder.
HF_WEIGHT_LOADERS = "convert_and_load_state_dict_in_model", "_load_state_dict_into_zero3_model"
HF_DISTRIBUTED_LOADER = "_load_and_finalize_distributed_pretrained_model"


def attention_implementation(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


# From one of transformers' expert modules to the name of the implementation that it runs.
EXPERTS_IMPLEMENTATION_PATH = "config", "_experts_implementation"
# The functions of `transformers.integrations.moe` that its grouped implementation multiplies with.
GROUPED_EXPERTS_HELPERS = "_grouped_linear", "_grouped_mm"


def expert_activation(experts: Any, hidden: Any) -> Any:
    """What each of transformers' implementations computes between an expert's two matmuls."""
    return experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)


def loss_function_getter(cls: Any) -> Callable[[Any], Any]:
    """Makes a function that returns a model's `loss_function` as the class `cls` defines it.

    torch.compile can trace it. For a model without a loss type, such as GPT-2, the property logs a
    warning and so breaks the graph. While compiling, this looks up what the property would return.
    """
    from transformers import modeling_utils

    getter: Any = getattr(modeling_utils.PreTrainedModel.loss_function, "fget", None)
    is_stock = getattr(getter, "__globals__", None) is vars(modeling_utils)

    @constant_under_compile
    def is_static() -> bool:
        return isinstance(inspect.getattr_static(cls, "loss_function"), staticmethod)

    def loss_function(model: Any) -> Any:
        # The compiler notices another getter, where it might miss another property.
        present: Any = getattr(cls.loss_function, "fget", None)
        if not is_stock or present is not getter:
            if is_static():  # The compiler would bind it to the model.
                return cls.loss_function
            return inspect.getattr_static(cls, "loss_function").__get__(model, cls)
        if (
            torch.compiler.is_compiling()
            and model.loss_type is None
            and not hasattr(model, "_loss_function")
        ):
            return modeling_utils.LOSS_MAPPING["ForCausalLM"]  # type: ignore[attr-defined]
        return getter(model)

    return loss_function


def function_inside_hub_wrapper(wrapper: object) -> Any:
    """The function that the `kernels` package has turned into this module, or None."""
    if not (isinstance(wrapper, nn.Module) and "_create_func_module" in type(wrapper).__qualname__):
        return None
    return inspect.getclosurevars(type(wrapper).forward).nonlocals.get("func")


def uses_hub_kernel(module: nn.Module) -> bool:
    """Whether `kernelize` has replaced a function that this module calls."""
    state = module.__dict__
    for wrapper in (state.get("_kernel_funcs") or state.get("_hidden_kernels") or {}).values():
        forward = wrapper.__dict__.get("forward")
        if forward is not None and getattr(forward, "__func__", None) is not type(wrapper).forward:
            return True
    return False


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
