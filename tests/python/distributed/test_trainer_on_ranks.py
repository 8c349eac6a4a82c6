"""transformers' Trainer with a sparse table on two ranks, against one process."""

import os

import torch
import torch.distributed as dist
import transformers
from ranks import World

from hotops import ngram

VOCAB, SEQUENCES = 50, 8


def _train(world, folder):
    if world.size > 1:
        places = {"RANK": dist.get_rank(), "WORLD_SIZE": world.size}
        os.environ |= {f"{at}{name}": str(x) for name, x in places.items() for at in ("", "LOCAL_")}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    (engram,) = ngram.attach(
        model, ngram.NGramHasher(VOCAB, heads=2, table_size=31), 4, sparse=True
    )
    torch.nn.init.normal_(engram.value_proj.weight, std=0.1)
    table = engram.embedding.weight
    start, others = table.detach().clone(), [p for p in model.parameters() if p is not table]
    # An eps this large keeps Adam from magnifying rounding.
    optimizers = [
        torch.optim.AdamW(others, lr=0.02, eps=1e-3),
        ngram.SparseRowAdam([table], lr=1.0, eps=1e-3),  # Its gradients are far below eps.
    ]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=SEQUENCES // world.size,
        max_grad_norm=0.1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(VOCAB, (SEQUENCES, 12))]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(ngram.CombinedOptimizer(optimizers), None)
    )
    assert trainer.accelerator.num_processes == world.size
    ngram.prepare_trainer(trainer)
    trainer.train()
    assert (table - start).abs().max() > 1e-3
    return model.state_dict()


def test_two_ranks_train_as_one_process_does(tmp_path):
    (alone,) = World(1).run(_train, tmp_path)
    first, second = World(2).run(_train, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-5)
