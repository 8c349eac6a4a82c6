"""Times TokenLoader beside a loop over a NumPy memory map, as nanoGPT has.

The shards are random ids in documents of about 750 tokens, and are in the page cache. Each timing
opens the dataset anew. The NumPy loop reads one shard, and makes no positions or masked labels.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from common.options import argument_parser, chosen_device
from common.records import OURS
from common.report import Report
from hotops.data import TokenDataset, TokenLoader
from loader.summary import RATE, WAIT

PEER = "numpy-memmap"
SHAPES = [(8, 512), (8, 2048), (256, 128), (32, 8192)]
VOCAB_SIZE = 50_257
MEAN_DOCUMENT = 750
STEP_SECONDS = 0.005


def write_shards(folder: Path, shards: int, tokens: int) -> None:
    random = np.random.default_rng(0)
    ids = random.integers(VOCAB_SIZE, size=tokens, dtype=np.uint16)
    entries = []
    for index in range(shards):
        names = {f"{kind}_file": f"{kind}-{index:06}.npy" for kind in ("tokens", "offsets")}
        ends = np.unique([0, tokens, *random.integers(tokens, size=tokens // MEAN_DOCUMENT)])
        np.save(folder / names["tokens_file"], ids)
        np.save(folder / names["offsets_file"], ends)
        entries.append({**names, "documents": len(ends) - 1, "tokens": tokens})
    manifest = {
        "format": "hotops-token-shards",
        "version": 1,
        "dtype": "uint16",
        "tokens": shards * tokens,
        "vocab_size": VOCAB_SIZE,
        "tokenizer_sha256": "",
        "shards": entries,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


def our_batches(folder: Path, size: int, length: int, device: str) -> Iterator[object]:
    loader = TokenLoader(TokenDataset(folder, length), size, device=device, drop_last=True)
    while True:
        yield from loader


def memmap_batches(folder: Path, size: int, length: int, device: str) -> Iterator[object]:
    ids = np.asarray(np.load(folder / "tokens-000000.npy", "r"))
    random = np.random.default_rng(0)
    while True:
        starts = random.integers(len(ids) - length, size=size)
        batch = torch.from_numpy(np.stack([ids[i : i + length] for i in starts], dtype=np.int64))
        yield batch.pin_memory().to(device, non_blocking=True) if device == "cuda" else batch


def batches_a_second(batches: Iterator[object], seconds: float, device: str) -> float:
    """Waits for the last copy too. The first batch isn't timed, as it opens the files."""
    next(batches)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        next(batches)
        count += 1
    if device == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def seconds_between_steps(batches: Iterator[object], steps: int) -> float:
    """The mean time in `next`, when each step is Python code that holds the GIL."""
    waited = 0.0
    for _ in range(steps):
        step_end = time.perf_counter() + STEP_SECONDS
        while (start := time.perf_counter()) < step_end:
            pass
        next(batches)
        waited += time.perf_counter() - start
    return waited / steps


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--shards", type=int, default=16, help="of 16 million tokens each")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each rate")
    arguments = parser.parse_args()
    device = chosen_device(arguments)
    seconds, steps = (0.01, 2) if arguments.tiny else (arguments.seconds, 128)
    report = Report("loader", arguments.out, device, [PEER])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_shards(folder, arguments.shards, 1 << (15 if arguments.tiny else 24))
        for size, length in SHAPES:
            case = {"batch_size": size, "sequence_length": length}
            job = folder, size, length, device
            sources = {OURS: our_batches(*job), PEER: memmap_batches(*job)}
            rates = {
                name: batches_a_second(batches, seconds, device) * size * length / 1e6
                for name, batches in sources.items()
            }
            report.add(RATE, {**case}, {**rates})
            report.add(WAIT, {**case}, {OURS: 1e6 * seconds_between_steps(sources[OURS], steps)})
    report.finish()


if __name__ == "__main__":
    main()
