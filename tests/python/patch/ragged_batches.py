"""Random padded and packed batches, and a look at what a model runs on them."""

import random
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotops._patch._varlen._layers import Unpadded

PADDINGS = ["right", "left", "both", "holes"]


def padding_mask(kind, rows, length):
    """The first row is full, and the second one is short."""
    places = torch.arange(length)
    lengths = torch.randint(1, length // 2, (rows, 1))
    lengths[0] = length
    starts = {"right": 0, "left": length - lengths}.get(kind, (length - lengths) // 2)
    mask = (places >= starts) & (places < starts + lengths)
    if kind == "holes":
        mask[1:] = torch.rand(rows - 1, length) < 0.4
    return mask.long()


def padded_batch(kind="right", device="cpu", rows=4, length=24, vocab=101):
    ids, mask = torch.randint(3, vocab - 1, (rows, length)), padding_mask(kind, rows, length)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"use_cache": False}


def packed_batch(device="cpu", rows=2, length=24, vocab=101, share_of_starts=0.15):
    ids, places = torch.randint(3, vocab - 1, (rows, length)), torch.arange(length)
    starts = torch.rand(rows, length) < share_of_starts
    starts[0, length // 3] = True
    positions = places - (places * starts).cummax(1).values
    inputs = {"input_ids": ids, "position_ids": positions}
    inputs["labels"] = ids.masked_fill(positions == 0, -100)
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"use_cache": False}


def random_batch(seed, device, longest=40):
    """Any mask or packing, with any of the labels ignored."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    rows, length = choose.randint(1, 5), choose.randint(4, longest)
    kind = choose.choice([*PADDINGS, "packed", "packed"])
    if kind == "packed":
        inputs = packed_batch(device, rows, length, share_of_starts=choose.choice([0.01, 0.1, 0.6]))
    else:
        inputs = padded_batch(kind, device, rows, length)
        if choose.random() < 0.3:
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        if rows > 2 and choose.random() < 0.2:
            inputs["attention_mask"][-1] = 0
        if choose.random() < 0.25:  # These labels score padding.
            inputs["labels"] = inputs["input_ids"].clone()
    ignored = torch.rand(rows, length) < choose.choice([0, 0.3, 0.8])
    inputs["labels"] = inputs["labels"].masked_fill(ignored.to(device), -100)
    inputs["labels"][0, -1] = 7
    if choose.random() < 0.3:
        del inputs["use_cache"]
    return inputs


class Work(TorchDispatchMode):
    """Unlike a hook, it does not change what a patched model does."""

    def __init__(self):
        super().__init__()
        self.attended = 0  # Queries, summed over the layers.
        self.head_rows = None
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        result = func(*args, **(kwargs or {}))
        if name == "_linear_cross_entropy_forward":
            self.head_rows = len(args[0])
        elif name == "_flash_attention_forward":
            self.attended += args[0].shape[:-2].numel()
        elif name.startswith("_scaled_dot_product") or name == "_safe_softmax":
            self.attended += args[0].shape[0] * args[0].shape[2]
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.shapes.add(tuple(result.shape))
        return result

    def has_dense_mask(self, rows, length):
        return (rows, 1, length, length) in self.shapes


def work_of(model, inputs):
    with Work() as work:
        model(**inputs)
    return work


def drops_padding(model, inputs):
    with mock.patch.object(Unpadded, "run", autospec=True, side_effect=Unpadded.run) as run:
        model(**inputs)
    return run.called
