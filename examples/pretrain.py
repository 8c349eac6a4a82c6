"""Pretrains a tokenizer and a small GPT on a text file: python pretrain.py TEXT NEW_FOLDER."""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import hotops
import hotops.nn.functional as F

VOCAB_SIZE, CONTEXT, WIDTH, HEADS, LAYERS = 4096, 128, 192, 3, 4
STEPS, BATCH_SIZE, LEARNING_RATE, SAVE_EVERY = 1000, 16, 2e-3, 100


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

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # Each is [batch, heads, seq, dim].
        q, k = self.rope(q, k)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Returns hidden states. The embedding's weight is also the output layer."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = hotops.nn.RMSNorm(WIDTH, 1e-5)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embedding(ids)))


def pretrain(text_file: Path, out: Path) -> None:
    text = hotops.data.read_text(text_file)
    tokenizer = hotops.Tokenizer.train([text], VOCAB_SIZE)
    tokens, _ = tokenizer.encode_packed([text])
    if len(tokens) <= CONTEXT:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs more than {CONTEXT}")
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    out.mkdir(parents=True)  # Fails if it exists, so two runs never share it.
    tokenizer.save(out / "tokenizer.json")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and hotops.build_info()["cuda"] else "cpu"
    bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model = GPT(tokenizer.vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    for step in range(1, STEPS + 1):
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))].to(device, torch.int64)
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            # The output layer and the loss in one op, which never holds all of the logits.
            loss = F.linear_cross_entropy(
                model(batch[:, :-1]), model.embedding.weight, batch[:, 1:]
            )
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, as a plain, .gz, .bz2 or .xz file")
    parser.add_argument("out", type=Path, help="a new folder for the tokenizer and the model")
    args = parser.parse_args()
    try:
        pretrain(args.text, args.out)
    except (OSError, ValueError) as error:
        parser.exit(1, f"pretrain.py: error: {error}\n")
