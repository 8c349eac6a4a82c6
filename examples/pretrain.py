"""Pretrains a small GPT on token shards, or with a new tokenizer on a corpus or a text file."""

import argparse
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import hotops
import hotops.nn.functional as F

VOCAB_SIZE, CONTEXT, WIDTH, HEADS, LAYERS = 4096, 128, 192, 3, 4
STEPS, BATCH_SIZE, LEARNING_RATE, SAVE_EVERY = 1000, 16, 2e-3, 100
# The names of files that hold documents as records. Any other file is read as one text.
RECORDS = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|arrows?|feather)(\.\w+)?$", re.IGNORECASE)

# Ids and their positions in their documents, each [BATCH_SIZE, CONTEXT + 1].
Batches = Iterator[tuple[Tensor, Tensor]]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = hotops.nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = hotops.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.rope = hotops.nn.RotaryEmbedding(WIDTH // HEADS)
        self.out = hotops.nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            hotops.nn.RMSNorm(WIDTH, 1e-5),
            hotops.nn.Linear(WIDTH, 6 * WIDTH, bias=False),
            hotops.nn.SwiGLU(),
            hotops.nn.Linear(3 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # Each is [batch, heads, seq, dim].
        q, k = self.rope(q, k)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Returns hidden states. The embedding's weight is also the output layer."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = hotops.nn.RMSNorm(WIDTH, 1e-5)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """A token attends to the earlier ones of its document, which starts at position 0."""
        documents = torch.zeros_like(ids) if positions is None else (positions == 0).cumsum(1)
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


def from_shards(folder: Path, device: str) -> tuple[hotops.Tokenizer, Batches]:
    dataset = hotops.data.TokenDataset(folder, CONTEXT + 1)
    loader = hotops.data.TokenLoader(dataset, BATCH_SIZE, device=device)
    batches = (batch for _epoch in itertools.count() for batch in loader)
    return dataset.tokenizer(), ((batch["input_ids"], batch["position_ids"]) for batch in batches)


def from_text(path: Path, field: str | None, device: str) -> tuple[hotops.Tokenizer, Batches]:
    """Trains a tokenizer, and holds all the text in memory."""
    if field or path.is_dir() or RECORDS.search(path.name):
        texts = [text for batch in hotops.data.read_documents(path, field=field) for text in batch]
    else:
        texts = [hotops.data.read_text(path)]
    tokenizer = hotops.Tokenizer.train(texts, VOCAB_SIZE)
    tokens, offsets = tokenizer.encode_packed(texts)
    if len(tokens) <= CONTEXT:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs more than {CONTEXT}")

    def draw() -> tuple[Tensor, Tensor]:
        places = torch.randint(len(tokens) - CONTEXT, (BATCH_SIZE, 1)) + torch.arange(CONTEXT + 1)
        positions = places - offsets[torch.searchsorted(offsets, places, right=True) - 1]
        return tokens[places].to(device, torch.int64), positions.to(device)

    return tokenizer, (draw() for _ in itertools.count())


def pretrain(data: Path, out: Path, field: str | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() and hotops.build_info()["cuda"] else "cpu"
    is_shards = not field and any(data.glob("tokens-*.npy"))
    tokenizer, batches = from_shards(data, device) if is_shards else from_text(data, field, device)
    out.mkdir(parents=True)  # Fails if it exists, so two runs never share it.
    tokenizer.save(out / "tokenizer.json")

    torch.manual_seed(0)
    bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model = GPT(tokenizer.vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    for step in range(1, STEPS + 1):
        batch, positions = next(batches)
        targets = batch.masked_fill(positions == 0, -100)[:, 1:]
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            hidden = model(batch[:, :-1], positions[:, :-1])
            # The output layer and the loss in one op, which never holds all of the logits.
            loss = F.linear_cross_entropy(hidden, model.embedding.weight, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        warmup, decay = min(1.0, 10 * step / STEPS), 0.55 + 0.45 * math.cos(math.pi * step / STEPS)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warmup * decay
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0 or step == STEPS:
            print(f"step {step:>5}   loss {loss.item():.3f}", flush=True)
            # Renaming a whole file means that a stop can't damage the last save.
            torch.save(model.state_dict(), out / "model.partial")
            (out / "model.partial").replace(out / "model.pt")

    ids = batch[:1, :8]
    with torch.no_grad():
        for _ in range(60):
            logits = model(ids[:, -CONTEXT:])[:, -1] @ model.embedding.weight.T
            ids = torch.cat([ids, logits.softmax(-1).multinomial(1)], 1)
    print(f"\nSample:\n{tokenizer.decode(ids[0])}\n\nThe model is in {out}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of shards, a corpus, or UTF-8 text")
    parser.add_argument("out", type=Path, help="a new folder for the tokenizer and the model")
    parser.add_argument("--field", help="the field or column with a corpus's text (text)")
    args = parser.parse_args(argv)
    try:
        pretrain(args.data, args.out, args.field)
    except (OSError, ValueError) as error:
        parser.exit(1, f"pretrain.py: error: {error}\n")


if __name__ == "__main__":
    main()
