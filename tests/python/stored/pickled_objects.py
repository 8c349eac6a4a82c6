"""Objects that users pickle whole, and what each of them computes.

`python pickled_objects.py FILE` stores them with their results. The file here was written by the
first release. It stands for users' files, so it is never written again.
"""

import sys

import sample_jobs as jobs
import torch
import transformers

from hotops import Tokenizer, ngram
from hotops.compat.triformer import TritonCrossEntropyLoss

HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_always_called",
)


def plain_model():
    config = transformers.GPT2Config(
        vocab_size=29, n_embd=8, n_layer=2, n_head=2, n_positions=20, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)
    return model


def attached_parts():
    """What `attach` adds to a model. transformers' own part would load only in its own version."""
    model = plain_model()
    hasher = ngram.NGramHasher(29, heads=2, table_size=11, layer_ids=[1])
    (engram,) = ngram.attach(model, hasher, 2)
    for parameter in engram.parameters():
        torch.nn.init.normal_(parameter)
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # Its hook is a local function, which has no pickle.
    model.train()(jobs.IDS)
    stack, block = model.transformer, model.transformer.h[1]
    names = (*HOOK_TABLES, "_gradient_checkpointing_func")
    in_stack = {name: getattr(stack, name) for name in HOOK_TABLES}
    return engram.eval(), in_stack, {name: getattr(block, name) for name in names}


def run_attached(parts):
    model = plain_model()
    model.transformer.h[1].engram, in_stack, in_block = parts
    vars(model.transformer).update(in_stack)
    vars(model.transformer.h[1]).update(in_block)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    steps = model.generate(jobs.IDS, attention_mask=torch.ones_like(jobs.IDS), **options)
    return model(jobs.IDS).logits, steps.logits


def layer_in_training():
    hasher = ngram.NGramHasher(token_map=torch.arange(29) % 9, heads=2, table_size=11)
    layer = ngram.Engram(ngram.NGramEmbedding(hasher, 2, sparse=True), 8)
    table = layer.embedding.weight
    dense = torch.optim.AdamW(p for p in layer.parameters() if p is not table)
    job = layer, ngram.CombinedOptimizer([dense, ngram.SparseRowAdam([table])])
    take_step(job)
    return job


def take_step(job):
    layer, optimizer = job
    layer(jobs.HIDDEN, jobs.IDS).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return [parameter.detach().clone() for parameter in layer.parameters()]


def run_kmeans(kmeans):
    codes = torch.as_tensor(kmeans.encoder.transform(jobs.ROWS, verbose=0))
    return codes, kmeans.predict(codes), kmeans.as_module()(codes)


def tokenizers():
    tokenizer = Tokenizer.from_file("v1/tokenizer.json")
    return tokenizer, tokenizer.as_module()


def run_tokenizers(both):
    tokenizer, module = both
    text = torch.tensor(list(b"the cat"), dtype=torch.uint8)
    return tokenizer(jobs.TEXTS)["input_ids"], module(text, torch.tensor([0, 3, 7]))


# How to make each object, and how to use it.
OBJECTS = {
    "attached": (attached_parts, run_attached),
    "layer and optimizer": (layer_in_training, take_step),
    "k-means": (lambda: jobs.fit_kmeans(jobs.fit_encoder(2), 2), run_kmeans),
    "tokenizer": (tokenizers, run_tokenizers),
    "loss": (TritonCrossEntropyLoss, lambda loss: loss(jobs.HIDDEN.clone(), jobs.IDS % 8)),
}

if __name__ == "__main__":
    torch.save({name: make() for name, (make, _) in OBJECTS.items()}, sys.argv[1])
    objects = torch.load(sys.argv[1], weights_only=False)
    results = {name: use(objects[name]) for name, (_, use) in OBJECTS.items()}
    torch.save((torch.load(sys.argv[1], weights_only=False), results), sys.argv[1])
