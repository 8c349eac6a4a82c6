"""What each page's samples take for granted: its files, and the names that its prose gives."""

import base64
import gzip
import json
import lzma
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pyarrow.parquet
import tiktoken
import tokenizers
import torch
import torch.distributed as dist
import transformers
from sklearn.pipeline import make_pipeline
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import hotops
from hotops.ngram import NGramEmbedding, NGramHasher

DEVICE = "cuda" if torch.cuda.is_available() and hotops.build_info()["cuda"] else "cpu"
TEXTS = ["To be, or not to be", "That is the question"]
HUB_NAMES = [
    "gpt2",
    "openai-community/gpt2",
    "google-bert/bert-base-cased",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def write_files(data_dir):
    """Fills the current folder. A folder with a Hub model's name stands in for it."""
    gpt2 = lzma.decompress((data_dir / "tokenizers" / "gpt2.json.xz").read_bytes())
    Path("tokenizer.json").write_bytes(gpt2)
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=7, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    transformers.PreTrainedTokenizerFast(
        tokenizer_file="tokenizer.json",
        pad_token="<|endoftext|>",
        eos_token="<|endoftext|>",
        chat_template="{{ messages[0].content }}",
    ).save_pretrained("model")
    for name in map(Path, HUB_NAMES):
        name.parent.mkdir(exist_ok=True)
        name.symlink_to(Path("model").resolve())

    for name in ("vectors.npy", "fingerprints.npy"):
        np.save(name, np.random.default_rng(0).integers(50, size=(600, 42), dtype=np.int16))
    Path("data").mkdir()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    Path("data/part.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    ranks = (b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    Path("ranks.tiktoken").write_bytes(b"".join(ranks))


def cluster():
    Path("embeddings").mkdir()
    table = pyarrow.table({"embedding": np.load("vectors.npy").tolist()})
    pyarrow.parquet.write_table(table, "embeddings/part.parquet")
    return {}


def distributed():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    tools = [DistributedDataParallel, NGramEmbedding, Shard]
    tools += [distribute_tensor, fully_shard, init_device_mesh]
    return {tool.__name__: tool for tool in tools} | {
        "dist": dist,
        "model": transformers.LlamaForCausalLM(config),
        "weight": torch.randn(50, 16),
        "hidden": torch.randn(4, 16, device=DEVICE),
        "target": torch.randint(50, (4,), device=DEVICE),
        "hasher": NGramHasher(50, table_size=11),
        "MyModel": lambda table: torch.nn.Sequential(table, torch.nn.Linear(1024, 2)),
    }


def engram():
    from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

    config = qwen.Qwen4ExpTextConfig(
        vocab_size=50,
        hidden_size=16,
        ple_embed_dim=24,
        heads_per_ngram=2,
        ngram_vocab_size_base=101,
        eos_token_id=7,
    )
    return {
        "config": config,
        "i": 1,
        "layers": 2,
        "qwen_layer": qwen.Qwen4ExpTextPLELayer(config, 4, 1),
        "dataset": [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}],
    }


def post_training():
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer.
    return {}


def pq():
    pieces = np.random.default_rng(0).normal(size=(6, 256, 7)).astype(np.float32)
    centres = np.arange(18, dtype=np.uint8).reshape(3, 6)
    old = SimpleNamespace(encoder=SimpleNamespace(codewords=pieces), k=3, cluster_centers_=centres)
    return {
        "dist": dist,
        "make_pipeline": make_pipeline,
        "own_rows": np.load("vectors.npy"),
        "chelombus": SimpleNamespace(PQKMeans=SimpleNamespace(load=lambda path: old)),
    }


def tokenizer_interfaces():
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    return {
        "other": tokenizers.Tokenizer.from_file("tokenizer.json"),
        "tiktoken": SimpleNamespace(get_encoding=lambda name: encoding),
        "pattern": r"\S+|\s+",
        "tokenizer": hotops.Tokenizer.from_pretrained("model"),
        "questions": TEXTS,
        "passages": TEXTS,
        "model": transformers.AutoModel.from_pretrained("model").to(DEVICE),
        "generated": [15496, 995],
    }


def pretraining():
    Path("corpus").mkdir()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS * 150)
    Path("corpus/part.jsonl.zst").write_bytes(pyarrow.compress(lines.encode(), "zstd", True))
    for name in ("web", "code"):
        Path(name).symlink_to("shards")
    return {}


def tokenizer_tools():
    return {"texts": TEXTS}


# Every page has these, so only a page that needs more has an entry in NAMES.
COMMON_NAMES = {"hotops": hotops, "torch": torch, "json": json, "Path": Path, "np": np}
NAMES = {
    "cluster.md": cluster,
    "distributed.md": distributed,
    "engram.md": engram,
    "post-training.md": post_training,
    "pq.md": pq,
    "pretraining.md": pretraining,
    "tokenizer-interfaces.md": tokenizer_interfaces,
    "tokenizer-tools.md": tokenizer_tools,
}

# The samples are written for real jobs. These changes fit them to a test.
EDITS = {
    "100_000": "20",
    " 100000 ": " 20 ",
    "--clusters 1000 ": "--clusters 20 ",
    "k=1000": "k=20",
    "[10_000, 50_000, 200_000]": "[2, 5, 20]",
    "table_size=50_000": "table_size=500",
    "(8,)": "(1,)",
    "Config(output_dir=": (
        f"Config(max_steps=1, pad_to_multiple_of=1, use_cpu={DEVICE == 'cpu'}, output_dir="
    ),
    '.save("tokenizer.json")': '.save("trained.json")',
}
if DEVICE == "cpu":
    EDITS |= {'"cuda"': '"cpu"', ".cuda()": "", "pin_memory=True": "pin_memory=False"}
