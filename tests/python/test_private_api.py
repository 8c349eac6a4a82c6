"""Each private name of torch and transformers still does what hotops relies on it for."""

import ast
import copy
import functools
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import transformers
from tokenizers import Tokenizer, models
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hotops import _private_api as api

PACKAGE = Path(api.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Underscore names of other libraries, and namedtuple's public methods.
NOT_THEIRS = {"_mergeable_ranks", "_pat_str", "_special_tokens", "_asdict", "_replace", "_fields"}
# Other names that torch or transformers also have: of sys, of tokenizers, and a key's suffix.
LOOKALIKES = {
    ("_backend.py", "_getframe"),
    ("_hugging_face.py", "_tokenizer"),
    ("_pretrained.py", "_token"),
}


def nodes_outside_the_module():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.name != "_private_api.py":
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                yield path, node


def private_names_in(*libraries):
    """The attributes that their sources define or use, for the parts that hotops works with."""
    names = {name for owner in (torch, torch.Tensor) for name in dir(owner)}
    for library, patterns in libraries:
        for pattern in patterns.split():
            for path in Path(library.__file__).parent.glob(pattern):
                names.update(re.findall(r"(?:\.|def )(_\w+)", path.read_text(encoding="utf-8")))
    return set(filter(PRIVATE.fullmatch, names))


def private_uses(nodes):
    """Imports of private modules, and private attributes that hotops does not define itself."""
    theirs = private_names_in(
        (torch, "nn/**/*.py optim/*.py autograd/*.py amp/*.py cuda/*.py utils/checkpoint.py"),
        (torch, "distributed/*.py distributed/fsdp/**/*.py distributed/tensor/*.py"),
        (transformers, "*.py generation/*.py utils/*.py"),
    )
    ours, uses = {"_C", *NOT_THEIRS, *api.OVERRIDDEN_NAMES}, []
    for path, node in nodes:
        dotted, attribute = [], None
        if isinstance(node, ast.Import):
            dotted = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            dotted = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute):
            dotted, attribute = [ast.unparse(node)], node.attr
            if isinstance(node.ctx, ast.Store) and dotted[0] == f"self.{attribute}":
                ours.add(attribute)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            dotted, attribute = [node.value], node.value
        for name in dotted:
            if re.fullmatch(
                r"(torch(?!\.\w+\.hotops)|transformers)(\.\w+)*\._[A-Za-z][\w.]*", name
            ):
                uses.append((path, node.lineno, name))
        if attribute in theirs and (path.name, attribute) not in LOOKALIKES:
            uses.append((path, node.lineno, attribute))
    return sorted({f"{path.name}:{line} {name}" for path, line, name in uses if name not in ours})


def test_no_other_module_uses_a_private_name():
    planted = (
        "from torch._dynamo import config\n"
        "module._forward_hooks\n"
        "getattr(config, '_attn_implementation')\n"
        "torch.ops.aten._unique"
    )
    nodes = [(Path("planted"), node) for node in ast.walk(ast.parse(planted))]
    uses = private_uses([*nodes, *nodes_outside_the_module()])
    assert {use.split()[0] for use in uses} == {f"planted:{line}" for line in (1, 2, 3, 4)}, uses


def test_each_name_has_a_test():
    tests = Path(__file__).read_text(encoding="utf-8")
    source = Path(api.__file__).read_text(encoding="utf-8")
    names = re.findall(r"^(?:def )?([A-Za-z]\w*)(?:\(|: | = )", source, re.MULTILINE)
    assert [name for name in names if not re.search(rf"\bapi\.{name}\b", tests)] == []


def test_autograd_modes():
    outside = api.autograd_modes()
    for block in (torch.no_grad(), torch.autocast("cpu"), torch.autograd.graph.save_on_cpu()):
        with block:
            assert api.autograd_modes() == api.autograd_modes() != outside
    assert api.autograd_modes() == outside


def test_stored_member():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    module.plain = torch.ones(1)
    assert api.stored_member(module, "0") is module[0]
    assert api.stored_member(module, "plain") is module.plain
    for name in ("weight", "running_mean"):
        assert api.stored_member(module[0], name) is getattr(module[0], name)
    assert api.stored_member(module, "absent") is None


def test_disabled_torch_function():
    class Subclass(torch.Tensor):
        __torch_function__ = api.disabled_torch_function

    assert type(torch.ones(1).as_subclass(Subclass).sin()) is torch.Tensor


def test_constant_under_compile():
    @api.constant_under_compile
    def untraceable(text):
        return len(ast.parse(text).body)

    compiled = torch.compile(lambda x: x * untraceable("a; b"), backend="eager", fullgraph=True)
    assert compiled(torch.ones(())).item() == 2


def test_importing_hotops_loads_neither_transformers_nor_the_compiler():
    script = (
        "import sys, hotops; sys.exit(bool({'transformers', 'torch._dynamo'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_torch_calls_the_methods_that_we_override():
    calls = []

    class Recording(nn.Module):
        def _apply(self, fn, recurse=True):
            calls.append(fn(torch.ones(1)).dtype)
            return super()._apply(fn, recurse)

        def _load_from_state_dict(
            self, state, prefix, metadata, strict, missing, unexpected, errors
        ):
            calls.append(prefix)

    nn.Sequential(Recording()).double().load_state_dict({})
    assert calls == [torch.float64, "0."]
    assert {"_apply", "_load_from_state_dict"} < set(api.OVERRIDDEN_NAMES)


def test_tensor_version():
    tensor = torch.ones(3)
    before = api.tensor_version(tensor)
    tensor[1:].add_(1)
    assert (before, api.tensor_version(tensor)) == (0, 1)


def test_assert_async():
    api.assert_async(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="our message"):
        api.assert_async(torch.tensor(False), "our message")


def test_mark_as_parameter():
    tensor = torch.ones(1).as_subclass(type("Subclass", (torch.Tensor,), {}))
    assert not isinstance(tensor, nn.Parameter)
    api.mark_as_parameter(tensor)
    assert isinstance(tensor, nn.Parameter)


def test_is_registered_op():
    functions = (torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.add)
    assert [api.is_registered_op(function) for function in functions] == [True, True, False]


def test_replace_buffers():
    indexed, listed, module = torch.ones(1), torch.zeros(1), nn.Module()

    class Buffers(dict):
        def items(self):
            return [("value", listed)]

    api.replace_buffers(module, Buffers(value=indexed))
    assert module.value is indexed
    assert next(module.buffers()) is listed
    assert torch.equal(module.state_dict()["value"], listed)


def test_has_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert api.has_saved_tensor_hooks()
    assert not api.has_saved_tensor_hooks()


@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_state_of_the_backward_pass(retain_graph):
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append((api.is_in_backward_pass(), api.is_graph_retained())))
    (2 * x).backward(retain_graph=retain_graph)
    assert seen == [(True, retain_graph)]
    assert not api.is_in_backward_pass()


def test_is_in_func_transform():
    assert torch.func.grad(lambda x: x * api.is_in_func_transform())(torch.ones(())) == 1
    assert not api.is_in_func_transform()


@pytest.mark.parametrize("hold", ["detach", "flatten", "untyped_storage"])
def test_is_sole_storage_owner(hold, device):
    tensor = torch.ones(2, 3, device=device)
    held = getattr(tensor, hold)()
    assert not api.is_sole_storage_owner(tensor)
    del held
    assert api.is_sole_storage_owner(tensor)


def test_borrowed_and_shared_memory_have_other_owners():
    assert not api.is_sole_storage_owner(torch.frombuffer(bytearray(8), dtype=torch.uint8))
    assert not api.is_sole_storage_owner(torch.ones(3).share_memory_())


def test_a_sparse_tensor_that_is_not_coalesced():
    indices, values = torch.tensor([[2, 0, 2]]), torch.randn(3, 4)
    tensor = api.unchecked_sparse_coo_tensor(
        1, 1, (5, 4), indices, values, dtype=values.dtype, layout=torch.sparse_coo, device="cpu"
    )
    assert api.sparse_nnz(tensor) == 3
    assert torch.equal(api.sparse_indices(tensor), indices)
    assert torch.equal(api.sparse_values(tensor), values)


def test_a_modules_tables():
    norm = nn.BatchNorm1d(3)
    assert api.submodules(nn.Sequential(norm)) == {"0": norm}
    assert api.own_parameters(norm)["weight"] is norm.weight
    assert api.own_buffers(norm)["running_mean"] is norm.running_mean


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks(kind, is_global):
    module = nn.Identity()
    owner, name = (nn.modules.module, f"module_{kind}") if is_global else (module, kind)
    with getattr(owner, f"register_{name}_hook")(print):
        assert api.has_hooks(module)
        assert (api.has_global_hooks(), api.has_own_hooks(module)) == (is_global, not is_global)
        assert api.own_hooks(module) == ([] if is_global else [print])
        assert api.has_own_pre_hooks(module) == (kind == "forward_pre" and not is_global)
        assert api.output_hooks(module) == ([] if kind == "forward_pre" else [print])
    assert not api.has_hooks(module)


def test_dispatch_mode():
    class Recording(api.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args)

    seen, x = [], torch.ones(1)
    with Recording():
        x.softmax(0).item()
    assert seen == ["_softmax", api.ITEM_OP]


def test_flash_attention_takes_these_arguments():
    x = torch.empty(2, 9, 4, 16, dtype=torch.bfloat16, device="meta")
    assert api.flash_attention(x, x, x, None, 9, 3, 0.0, None).shape == x.shape


def test_flash_attention(cuda):
    x = torch.randn(9, 4, 16, dtype=torch.float16, device=cuda)
    bounds = torch.tensor([0, 2, 9], dtype=torch.int32, device=cuda)
    visible = torch.block_diag(torch.ones(2, 2), torch.ones(7, 7)).tril().triu(-2).bool()
    heads = x.transpose(0, 1).float()
    expected = nn.functional.scaled_dot_product_attention(
        heads, heads, heads, visible.to(cuda), scale=0.1
    )
    actual = api.flash_attention(x, x, x, bounds, 7, 3, 0.0, 0.1).transpose(0, 1)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=5e-3)


def test_is_compiled_module():
    module = nn.Linear(1, 1)
    assert not api.is_compiled_module(module)
    assert api.is_compiled_module(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert api.is_compiled_module(module)


def test_is_replica():
    module = nn.Linear(1, 1)
    assert not api.is_replica(module)
    assert api.is_replica(module._replicate_for_data_parallel())


def test_is_fsdp1_shard():
    flat = torch.distributed.fsdp.FlatParameter(torch.ones(2))
    assert [api.is_fsdp1_shard(each) for each in (flat, torch.ones(2))] == [True, False]


def test_active_checkpoint():
    x, seen = torch.ones(2, requires_grad=True), []

    def function(x):
        seen.append(api.active_checkpoint())
        return x.sin().sin()

    sum(checkpoint(function, x, use_reentrant=False) for _ in range(2)).sum().backward()
    first, second, *again = seen
    assert None is not first is not second
    assert {*again} == {first, second}
    with torch.autograd.graph.save_on_cpu():
        assert api.active_checkpoint() is None


def test_has_modes():
    with torch.device("cpu"):
        assert not api.has_modes()
        with torch.overrides.BaseTorchFunctionMode():
            assert api.has_modes()
    with FlopCounterMode(display=False):
        assert api.has_modes()
    assert not api.has_modes()


def test_the_loaders_of_weights():
    from transformers import modeling_utils

    for name in api.HF_WEIGHT_LOADERS:
        assert list(inspect.signature(getattr(modeling_utils, name)).parameters)[1] == "state_dict"
    methods = [name for name in dir(modeling_utils.PreTrainedModel) if "load_and_finalize" in name]
    assert methods in ([], [api.HF_DISTRIBUTED_LOADER])


def test_deprecated_arguments():
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert [api.implicit_softmax_dim("softmax", dims, 1) for dims in (2, 3)] == [1, 0]
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert api.legacy_reduction(False, None) == "sum"


@pytest.mark.parametrize("fused", [False, True])
def test_supports_amp_scaling(fused):
    optimizer = torch.optim.AdamW(nn.Linear(1, 1).parameters(), fused=fused)
    assert api.supports_amp_scaling(optimizer) == fused


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_optimizer_hooks(method, when):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    getattr(optimizer, f"register_{method}_{when}_hook")(print)
    assert list(api.optimizer_hooks(optimizer, f"{method}_{when}")) == [print]


def test_what_the_compiler_traces():
    outside = api.disable_dynamo(lambda: torch.compiler.is_compiling())

    def function(x):
        return x + torch.tensor([api.is_under_compile(), api.is_exporting(), outside()])

    assert torch.compile(function, backend="eager")(torch.zeros(3)).tolist() == [1, 0, 0]
    assert function(torch.zeros(3)).tolist() == [0, 0, 0]


def test_is_under_compile_in_a_frame_that_runs_eagerly():
    skipped = torch.compiler.disable(api.is_under_compile, recursive=False)
    assert torch.compile(lambda: skipped(), backend="eager")()


@pytest.mark.parametrize("strict", [False, True])
def test_is_exporting(strict):
    class Model(nn.Module):
        def forward(self, x):
            return x + int(api.is_exporting())

    x = torch.zeros(())
    assert torch.export.export(Model(), (x,), strict=strict).module()(x) == 1


def test_register_fake_class():
    from torch._library.fake_class_registry import find_fake_class

    fake = find_fake_class("__torch__.torch.classes.hotops._Tokenizer")
    assert api.register_fake_class("hotops::_Tokenizer", fake) is fake


def test_register_inductor_fallback():
    from torch._inductor import lowering

    with torch.library._scoped_library("hotops_test", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        overload = torch.ops.hotops_test.op.default
        api.register_inductor_fallback(overload)
        assert overload in lowering.fallbacks


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_default_process_group(group):
    assert api.default_process_group() is group


def test_ddp(group):
    model, seen = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False)), []
    api.ignore_in_ddp(model, ["0.weight"])
    api.ignore_in_ddp(model, ["0.bias"])
    wrapper = DistributedDataParallel(model)
    model.register_forward_hook(lambda *_: seen.append(api.running_ddp()))
    wrapper(torch.ones(1))
    assert [*seen, api.running_ddp()] == [wrapper, None]
    assert [api.is_ignored_in_ddp(p) for p in model.parameters()] == [True, True, False]
    assert [p is model[1].weight for p in api.ddp_reduced_parameters(wrapper)] == [True]


def test_is_fsdp_managed(group):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(2, 2))
    assert not api.is_fsdp_managed(model[0])
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
    assert api.is_fsdp_managed(model[0])


def test_is_strided_shard():
    from torch.distributed.tensor import Shard, placement_types

    assert api.is_strided_shard(placement_types._StridedShard(0, split_factor=2))
    assert not api.is_strided_shard(Shard(0))


@pytest.fixture
def gpt2():
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def test_from_pretrained_marks_tensors_and_modules(gpt2, tmp_path):
    gpt2.save_pretrained(tmp_path)
    norm = type(gpt2).from_pretrained(tmp_path).transformer.ln_f
    assert getattr(norm, api.HF_INITIALIZED)
    assert getattr(norm.weight, api.HF_INITIALIZED)


def test_hub_wrappers():
    kernels = pytest.importorskip("kernels")

    def double(x):
        return 2 * x

    wrapper = kernels.use_kernel_forward_from_hub("double")(double)
    assert api.function_inside_hub_wrapper(wrapper) is double
    assert api.function_inside_hub_wrapper(torch.nn.ReLU()) is None

    @kernels.use_kernelized_func(wrapper)
    class Layer(torch.nn.Module):
        def forward(self, x):
            return wrapper(x)

    layer = Layer()
    assert not api.uses_hub_kernel(layer)
    (wrappers,) = (value for name, value in vars(layer).items() if "kernel" in name)
    wrappers["double"].forward = types.MethodType(lambda _, x: 3 * x, wrappers["double"])
    assert layer(1) == 3
    assert api.uses_hub_kernel(layer)


def test_attention_implementation(gpt2):
    gpt2.set_attn_implementation("eager")
    assert api.attention_implementation(gpt2.config) == "eager"


@pytest.mark.parametrize("gated", [True, False])
def test_transformers_experts(gated, monkeypatch):
    from transformers.integrations import moe
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.MixtralConfig(**sizes, experts_implementation="grouped_mm")
    experts = MixtralExperts(config).requires_grad_(False)
    assert functools.reduce(getattr, api.EXPERTS_IMPLEMENTATION_PATH, experts) == "grouped_mm"
    first, down = (
        experts.gate_up_proj.normal_()[:, : 16 if gated else 8],
        experts.down_proj.normal_(),
    )
    experts.has_gate, experts.up_proj = gated, first
    helpers = [mock.Mock(wraps=getattr(moe, name)) for name in api.GROUPED_EXPERTS_HELPERS]
    for name, helper in zip(api.GROUPED_EXPERTS_HELPERS, helpers, strict=True):
        monkeypatch.setattr(moe, name, helper)
    x = torch.randn(3, 8)
    output = experts(x, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
    torch.testing.assert_close(output, api.expert_activation(experts, x @ first[0].T) @ down[0].T)
    assert [helper.call_count for helper in helpers] == [2, 2]


def test_the_loss_function(gpt2):
    loss_function = api.loss_function_getter(type(gpt2))
    stock = sys.modules[api.HF_LOSS_MODULE].ForCausalLMLoss

    @torch.compile(backend="eager", fullgraph=True)
    def is_stock(model, x):
        return x + int(loss_function(model) is stock)

    assigned = copy.deepcopy(gpt2)
    assigned.loss_function = print
    assert [loss_function(model) for model in (gpt2, assigned)] == [stock, print]
    assert [is_stock(model, torch.zeros(())) for model in (gpt2, assigned)] == [1, 0]


def test_a_wrapper_subclass():
    seen = []

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append("function")
            with api.without_subclass_functions():
                return func(*args, **kwargs or {})

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return api.make_wrapper_tensor(cls, func(layout.contiguous(), *args[1:]), "cpu")

    layout = torch.empty(3, 2, device="meta").T
    wrapper = api.make_wrapper_tensor(Wrapper, layout, "cpu")
    wrapper.reshape(6)
    assert seen == ["function", torch.ops.aten.clone.default, api.unsafe_view]
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()
    with api.without_subclass_dispatch():
        wrapper.set_(torch.ones(4))
    assert wrapper.shape == (4,)
    assert api.map_only(int, str, (1, {"a": [2, None]})) == ("1", {"a": ["2", None]})


def test_the_context_that_a_head_runs_in():
    def context():
        return api.saved_tensor_hooks(), api.is_in_autograd_function(), api.is_in_make_fx()

    class Recording(torch.autograd.Function):
        forward = staticmethod(lambda ctx: seen.append(context()))

    seen = [torch.no_grad()(context)(), torch.inference_mode()(context)()]
    assert seen == [(None, False, False)] * 2
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        Recording.apply()
    make_fx(lambda: seen.append(context()))()
    assert seen[2:] == [((abs, print), True, False), (None, False, True)]


def test_the_checkpoint_function(gpt2):
    (layer,), calls = gpt2.transformer.h, []
    assert api.checkpoint_function(layer) is None
    gpt2.gradient_checkpointing_enable()
    stock = api.checkpoint_function(layer)
    api.set_checkpoint_function(layer, lambda *a, **k: calls.append(1) or stock(*a, **k))
    gpt2.train()(torch.tensor([[1, 2]]))
    assert calls == [1]


def test_set_backend_tokenizer():
    first, second = (Tokenizer(models.WordLevel({"a": id}, "a")) for id in (0, 1))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=first)
    api.set_backend_tokenizer(tokenizer, second)
    assert tokenizer.backend_tokenizer is second
    assert tokenizer.encode("a") == [1]


def test_a_tuner_calls_its_pre_injection_method(gpt2, monkeypatch):
    import peft

    config, calls = peft.LoraConfig(fan_in_fan_out=True), []
    monkeypatch.setattr(peft.LoraModel, api.PEFT_PRE_INJECTION, lambda _, *a: calls.append(a))
    peft.get_peft_model(gpt2, config)
    assert calls == [(gpt2, config, "default")]
