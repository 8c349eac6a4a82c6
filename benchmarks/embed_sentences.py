"""Embeds the sentences of a text, as real data for the clustering benchmarks."""

import argparse
import random
import re
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from common.text import read_text

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
MOST_TOKENS = 64


@torch.inference_mode()
def embed(sentences: list[str]) -> torch.Tensor:
    """The mean of each sentence's token states, at length 1, as the model's card prescribes."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    embeddings = torch.empty(len(sentences), model.config.hidden_size)
    by_length = torch.tensor(list(map(len, sentences))).argsort()
    for rows in tqdm(by_length.split(BATCH_SIZE)):
        texts = [sentences[row] for row in rows.tolist()]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
        )
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        embeddings[rows] = torch.nn.functional.normalize(states.sum(1))
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, plain or .xz")
    parser.add_argument("output", type=Path, help="the .npy file to write")
    parser.add_argument("--sentences", type=int, default=50_000, help="the most to embed")
    arguments = parser.parse_args()
    sentences = re.split(r"(?<=[.!?])\s+", read_text(arguments.text))
    random.Random(0).shuffle(sentences)
    np.save(arguments.output, embed(sentences[: arguments.sentences]).numpy())


if __name__ == "__main__":
    main()
