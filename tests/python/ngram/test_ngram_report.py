"""table_report against counts in Python."""

from collections import Counter

import numpy as np
import pytest
import torch
from hash_oracle import VOCAB, formula, random_ids

from hotops.ngram import NGramHasher, table_report


def test_counts_load_and_collisions(device):
    token_map = [raw // 2 for raw in range(20)]
    options = {"orders": (3, 1, 2), "heads": 2, "table_size": (29, 2, 5), "layer_ids": (4, 0)}
    hasher = NGramHasher(token_map=token_map, **options).to(device)
    ids = torch.randint(20, (7, 50), device=device)
    report = table_report(hasher, iter(ids))
    assert report.positions == 350
    assert len(report.orders) == 6

    rows = formula(hasher, ids).unflatten(3, (3, 2))
    padded = [[0, 0] + [token_map[i] for i in row] for row in ids.tolist()]
    for entry in report.orders:
        layer, slot = hasher.layer_ids.index(entry.layer_id), hasher.orders.index(entry.order)
        ngrams = {
            tuple(padded[b][t + 3 - entry.order : t + 3]): tuple(rows[b, t, layer, slot].tolist())
            for b, t in np.ndindex(7, 50)
        }
        users = Counter(row for heads in ngrams.values() for row in heads)
        size = sum(hasher.primes[layer].view(3, 2)[slot].tolist())
        assert (entry.ngrams, entry.rows, entry.load) == (len(ngrams), size, len(users) / size)
        assert entry.collisions == sum(n for n in users.values() if n > 1) / (2 * len(ngrams))
        assert entry.ambiguous == sum(n for n in Counter(ngrams.values()).values() if n > 1)
    assert any(entry.ambiguous for entry in report.orders)
    assert len(str(report).splitlines()) == 8


def test_every_form_of_a_corpus_gives_one_report():
    hasher, ids = NGramHasher(VOCAB, table_size=101), random_ids(4, 19)
    padded = torch.nn.functional.pad(ids, (3, 2), value=-100)
    packed = torch.cat([ids.flatten(), torch.tensor([-1])])
    corpora = [
        [*ids.tolist(), []],
        ids.numpy().astype(np.uint16),
        ids.split(3),
        {"input_ids": padded, "attention_mask": (padded >= 0).long(), "labels": ids},
        [{"input_ids": row, "mask": row >= 0} for row in padded],
        {"input_ids": packed, "cu_seqlens": [0, 19, 38, 57, 76]},
    ]
    for corpus in corpora:
        assert table_report(hasher, corpus) == table_report(hasher, ids)


def test_qwens_ngrams_stop_at_an_end_of_text():
    hasher = NGramHasher(9, orders=(3,), scheme="qwen", eos_id=8)
    # 1 and 2 after an end, then 1 8 and 2 8: what precedes an end is never seen.
    assert table_report(hasher, torch.tensor([1, 8, 2, 8, 1, 8, 1])).orders[0].ngrams == 4


@pytest.mark.parametrize(
    "corpus, message",
    [([], "at least one token"), ([1, 2], "batch"), ([[VOCAB]], "got 989"), ([[0.5]], "input_ids")],
)
def test_a_bad_corpus_is_an_error(corpus, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        table_report(NGramHasher(VOCAB), corpus)
