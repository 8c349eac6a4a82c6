"""An attached Engram layer sees the context that attention sees.

The oracle is the same model on each token's own history, as a bare row without mask or cache.
"""

import itertools

import pytest
import torch
import transformers
from attached_models import (
    CACHE,
    assert_close,
    main_families,
    small_hasher,
    tokens,
    with_memory,
)

import hotops
from hotops.ngram._transformers.masks import as_tensor, sees_previous

SIZES = [4, 1, 10]
TREE = [-1, 0, 1, 2, 3, 2, 5, 4, 6, -1, 9, 7, 8, 12, 10]  # Each position's parent.


def ancestry(parents, device):
    """[queries, keys]: each position sees itself and its ancestors."""
    sees = torch.eye(len(parents), dtype=torch.bool)
    for position, parent in enumerate(parents):
        if parent >= 0:
            sees[position] |= sees[parent]
    return sees.to(device)


def additive(sees):
    return torch.zeros_like(sees, dtype=torch.float32).masked_fill(~sees, torch.finfo().min)


def each_alone(model, ids, sees):
    return torch.stack([model(ids[:, row]).logits[:, -1] for row in sees], 1)


def with_holes(device):
    mask = torch.ones(3, 24, dtype=torch.long)
    mask[0, 3:5], mask[0, 22:], mask[1, :2], mask[1, 4:18], mask[2, 1::2] = 0, 0, 0, 0, 0
    return tokens(3, 24, device), mask.to(device)


@main_families
@pytest.mark.parametrize("cuts", [[0, 24], [0, 4, 5, 19, 20, 24]], ids=["whole", "cached"])
@pytest.mark.parametrize("as_4d", [False, True])
def test_padding_anywhere_is_skipped(device, family, cuts, as_4d):
    model, (ids, mask) = with_memory(family, device), with_holes(device)
    positions, cache, pieces = (mask.cumsum(1) - 1).clamp(min=0), None, []
    sees = (mask[:, None, None].bool().expand(-1, 1, 24, -1)).tril()
    for start, end in itertools.pairwise(cuts):
        output = model(
            ids[:, start:end],
            attention_mask=additive(sees[:, :, start:end, :end]) if as_4d else mask[:, :end],
            position_ids=positions[:, start:end],
            **{CACHE: cache},
        )
        cache = output[CACHE]
        pieces.append(output.logits)
    actual = torch.cat(pieces, 1)[mask.bool()]
    bare = [model(row[kept.bool()][None]).logits[0] for row, kept in zip(ids, mask, strict=True)]
    assert_same_with_gradients(model, actual, torch.cat(bare))


def assert_same_with_gradients(model, actual, expected):
    assert_close(actual, expected)
    upstream, parameters = torch.randn_like(actual) / 10, list(model.parameters())
    assert_close(*(torch.autograd.grad(x, parameters, upstream) for x in (actual, expected)))


@pytest.mark.parametrize(
    ("attention", "options"),
    [("sdpa", {}), ("eager", {"conv_kernel": None}), ("sdpa", {"conv_kernel": 2})],
)
@pytest.mark.parametrize(
    "hashing", [{}, {"scheme": "qwen", "eos_id": 5, "orders": (1, 4)}], ids=len
)
@pytest.mark.parametrize("cuts", [[0, 15], [0, 3, 8, 9, 15]], ids=["whole", "cached"])
def test_a_branching_mask(device, attention, options, hashing, cuts):
    model = with_memory("llama", device, small_hasher(**hashing), **options)
    model.set_attn_implementation(attention)
    ids, sees = tokens(2, 15, device), ancestry(TREE, device)
    ids[0, 5] = 5
    mask = (sees if attention == "sdpa" else additive(sees))[None, None]
    positions, cache, pieces = sees.sum(1)[None] - 1, None, []
    for start, end in itertools.pairwise(cuts):
        output = model(
            ids[:, start:end],
            attention_mask=mask[:, :, start:end, :end],
            position_ids=positions[:, start:end],
            **{CACHE: cache},
        )
        cache = output[CACHE]
        pieces.append(output.logits)
    assert_same_with_gradients(model, torch.cat(pieces, 1), each_alone(model, ids, sees))


def test_a_block_mask_reads_as_its_dense_mask():
    from torch.nn.attention.flex_attention import create_block_mask

    sees = ancestry(TREE, "cpu")
    mask = create_block_mask(lambda b, h, q, k: sees[q, k], None, None, 15, 15, device="cpu")
    assert torch.equal(as_tensor(mask), sees[None, None])
    assert torch.equal(sees_previous(mask, 15), sees.diagonal(-1)[None])


@pytest.mark.parametrize(
    "flaw", ["two parents", "skips an ancestor", "heads differ", "looks ahead"]
)
def test_refuses_a_mask_without_a_single_history(flaw):
    mask = ancestry(TREE, "cpu").repeat(1, 2, 1, 1)
    if flaw == "two parents":
        mask[:, :, 6, 4] = True
    elif flaw == "skips an ancestor":
        mask[:, :, 4, 2] = False
    elif flaw == "heads differ":
        mask[:, 1] = torch.ones(15, 15).tril()
    else:
        mask[:, :, 3, 9] = True
    with pytest.raises(ValueError, match="single history"):
        with_memory("llama")(tokens(1, 15), attention_mask=mask)


def varlen_attention(module, query, key, value, mask, scaling=None, **marks):
    """Keeps documents apart by the call's marks, as FlashAttention's variable-length call does."""
    places = torch.arange(query.shape[2], device=query.device)
    if marks.get("cu_seq_lens_q") is not None:
        documents = torch.bucketize(places, marks["cu_seq_lens_q"], right=True)
    elif marks.get("seq_idx") is not None:
        documents = marks["seq_idx"][0]
    else:
        documents = (marks["position_ids"][0] == 0).cumsum(0)
    sees = (documents == documents[:, None]).tril()
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, sees, scale=scaling
    )
    return output.transpose(1, 2), None


def packed(device, *names):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": tokens(1, size)[0].tolist()} for size in SIZES])
    return {name: batch[name].to(device) for name in ("input_ids", *names)}


@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_each_mark_of_packed_documents(device, mark):
    transformers.AttentionInterface.register("varlen", varlen_attention)
    model, batch = with_memory("llama", device), packed(device, mark)
    expected = torch.cat([model(part).logits for part in batch["input_ids"].split(SIZES, 1)], 1)
    model.set_attn_implementation("varlen")
    assert_same_with_gradients(model, model(**batch).logits, expected)


def test_bounds_that_a_patched_models_attention_follows(device):
    model, batch = with_memory("llama", device), packed(device, "cu_seq_lens_q")
    expected = torch.cat([model(part).logits for part in batch["input_ids"].split(SIZES, 1)], 1)
    hotops.patch(model)
    assert_close(model(**batch, use_cache=False).logits, expected)


@pytest.mark.parametrize("reason", ["no positions", "a padding mask", "a cache"])
def test_marks_that_attention_ignores_split_nothing(device, reason):
    model = with_memory("llama", device)
    batch = packed(device, "position_ids", "cu_seq_lens_q", "seq_idx")
    ids = batch["input_ids"]
    if reason == "no positions":
        del batch["position_ids"]
    elif reason == "a padding mask":
        batch["attention_mask"] = torch.ones_like(ids)
    causal = torch.ones(1, 1, 15, 15, dtype=torch.bool, device=device).tril()
    expected = model(ids, attention_mask=causal, position_ids=batch.get("position_ids")).logits
    assert_close(model(**batch, use_cache=reason == "a cache").logits, expected)


def test_a_model_whose_mask_holds_only_the_padding():
    model, (ids, mask) = with_memory("openai-gpt"), with_holes("cpu")
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    actual = model(ids, attention_mask=mask, position_ids=positions).logits[mask.bool()]
    bare = [model(row[kept.bool()][None]).logits[0] for row, kept in zip(ids, mask, strict=True)]
    assert_close(actual, torch.cat(bare))


def test_a_model_without_positions_ignores_them():
    model, batch = with_memory("mamba"), packed("cpu", "position_ids")
    assert_close(model(**batch, use_cache=False).logits, model(batch["input_ids"]).logits)


@pytest.mark.parametrize("failing", ["model.layers.0.mlp", "model.layers.2.self_attn", "lm_head"])
@torch.no_grad()
def test_a_cache_survives_a_failed_step_and_a_crop(device, failing):
    def fail(*_):
        raise torch.OutOfMemoryError

    model, ids = with_memory("llama", device), tokens(2, 9, device)
    cache = model(ids[:, :6])[CACHE]
    hook = model.get_submodule(failing).register_forward_pre_hook(fail)
    with hook, pytest.raises(torch.OutOfMemoryError):
        model(tokens(2, 3, device), **{CACHE: cache})
    for layer in cache.layers:
        if extra := layer.get_seq_length() - 6:
            layer.crop(-extra)
    assert_close(model(ids[:, 6:], **{CACHE: cache}).logits, model(ids).logits[:, 6:])


def test_a_cache_with_branches_can_be_cropped_but_not_gathered_by_hand():
    model, ids, sees = with_memory("llama"), tokens(1, 7), ancestry(TREE[:7], "cpu")
    tree = {"attention_mask": additive(sees)[None, None], "position_ids": sees.sum(1)[None] - 1}
    cropped, gathered = (model(ids, **tree, use_cache=True)[CACHE] for _ in range(2))
    cropped.crop(-4)
    expected = model(ids[:, [0, 1, 2, 5, 6]]).logits[:, 3:]
    assert_close(model(ids[:, 5:], **{CACHE: cropped}).logits, expected)
    for layer in gathered.layers:
        layer.keys, layer.values = (x[:, :, [0, 1, 2, 5]] for x in (layer.keys, layer.values))
    with pytest.raises(ValueError, match="shortened by hand"):
        model(ids[:, 6:], **{CACHE: gathered})
