import json
import random

import numpy as np
import pytest
import torch
from tokenizer_samples import random_texts, trained_json, with_oracle
from tokenizers import Tokenizer as Oracle
from tokenizers import decoders

import hotops

DECODERS = [
    None,
    decoders.ByteLevel(),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.BPEDecoder(),
    decoders.BPEDecoder(""),
    decoders.WordPiece(),
    decoders.WordPiece(cleanup=False),
    decoders.CTC(),
    decoders.CTC(cleanup=False),
    decoders.Metaspace(),
    decoders.Metaspace(prepend_scheme="never"),
    decoders.Replace("▁", " "),
    decoders.Replace("", "-"),
    decoders.Strip("▁", 2, 0),
    decoders.Strip("x", 0, 1),
    decoders.Sequence([]),
    decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    ),
]
MARKED_TOKENS = [
    *["▁", "▁▁▁a▁b", "##ing", "##", "end</w>", "<pad>", "|", "axx", "Ġa", "Ã", "©", "中 Ġ"],
    *["n't", "do not", "' x", ".", "?", "!", ",", "'m", "'s", "'ve", "'re"],
    *["<0x41>", "<0xC3>", "<0xA9>", "<0xff>", "<0xZZ>", "<0x+A>"],
]


@pytest.mark.parametrize("skip", [False, True])
def test_any_ids_decode_as_the_oracle(skip):
    ours, oracle = with_oracle(trained_json())
    rng = random.Random(0)
    # Single bytes make invalid UTF-8; the last ids are the special token and two without a token.
    pool = [*range(400), *range(ours.vocab_size - 1, ours.vocab_size + 2)]
    batch = [rng.choices(pool, k=rng.randrange(40)) for _ in range(3000)]
    expected = oracle.decode_batch(batch, skip_special_tokens=skip)
    assert ours.decode_batch(batch, skip_special_tokens=skip) == expected


@pytest.mark.parametrize("decoder", DECODERS, ids=lambda decoder: type(decoder).__name__)
def test_standard_decoders(decoder):
    oracle = Oracle.from_str(trained_json())
    oracle.add_tokens(MARKED_TOKENS)
    spec = json.loads(oracle.to_str())
    spec["decoder"] = decoder and json.loads(decoder.__getstate__())
    ours, oracle = with_oracle(json.dumps(spec))
    rng = random.Random(0)
    pool = [oracle.token_to_id(token) for token in MARKED_TOKENS]
    batch = [rng.choices(pool, k=rng.randrange(8)) for _ in range(1000)]
    batch = [ids for ids in batch if ids]  # The oracle's BPEDecoder may panic on no tokens.
    assert ours.decode_batch(batch) == oracle.decode_batch(batch, skip_special_tokens=False)
    assert ours.decode([]) == ""


def test_round_trip_from_any_container(device):
    tokenizer = hotops.Tokenizer(trained_json())
    for text in random_texts(50, 50):
        ids = tokenizer.encode(text)
        strided = torch.tensor(ids, device=device).repeat_interleave(2)[::2]
        for form in (ids, tuple(ids), np.array(ids, np.uint16), strided):
            assert tokenizer.decode(form) == text
    assert tokenizer.decode_batch(torch.tensor([tokenizer.encode("ab")] * 2)) == ["ab", "ab"]


def test_bad_ids():
    tokenizer = hotops.Tokenizer(trained_json())
    with pytest.raises(ValueError, match="-100 at position 1"):
        tokenizer.decode([5, -100])
    for ids in ([1.5], [[1, 2]], "text", torch.ones(2)):
        with pytest.raises(TypeError, match="one sequence of integers"):
            tokenizer.decode(ids)
