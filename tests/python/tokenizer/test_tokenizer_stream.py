"""Decoding one id at a time, and the cache's statistics."""

import codecs
import random

import numpy as np
import pytest
import tokenizers
import torch
from interface_samples import WORDS, real_json
from tokenizer_samples import PROSE, REAL_TOKENIZERS, random_texts, trained_json, with_oracle
from tokenizers import decoders, models, pre_tokenizers

import hotops

TRICKY_BYTES = b"a \x80\x9f\xa9\xbd\xbf\xc0\xc3\xe0\xe4\xed\xef\xf0\xf4\xff"


def pieces(tokenizer, ids, **options):
    stream = tokenizer.decode_stream(**options)
    return [*map(stream.step, ids), stream.flush()]


def of_tokens(tokens, decoder):
    tokenizer = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoder
    return with_oracle(tokenizer.to_str())


def byte_level():
    """Each byte is its own id."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    others = iter(sorted(each for each in alphabet if ord(each) > 255))
    tokens = [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]
    return of_tokens(tokens, decoders.ByteLevel())[0]


def byte_fallback():
    """Each byte is its own id, and 256 is a word."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    return of_tokens([*tokens, "▁word"], decoders.Sequence(steps))[0]


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_each_character_comes_with_its_last_byte(make):
    assert pieces(make(), "🙂🙂".encode()) == ["", "", "", "🙂", "", "", "", "🙂", ""]
    assert pieces(make(), "\ufffdé".encode()) == ["", "", "\ufffd", "", "é", ""]


def test_invalid_bytes_of_byte_level_are_replaced_as_python_does():
    tokenizer, rng = byte_level(), random.Random(0)
    for _ in range(300):
        data = bytes(rng.choices(TRICKY_BYTES, k=rng.randrange(60)))
        python = codecs.getincrementaldecoder("utf-8")("replace")
        expected = [python.decode(bytes([byte])) for byte in data] + [python.decode(b"", True)]
        found = pieces(tokenizer, data)
        assert "".join(found) == "".join(expected) == tokenizer.decode(list(data)), data
        # Python holds the start of a surrogate back, though it can only turn out invalid.
        assert found == expected or 0xED in data, data


def test_invalid_bytes_of_byte_fallback_are_replaced_one_by_one():
    tokenizer, rng = byte_fallback(), random.Random(0)
    assert pieces(tokenizer, [0xF0, 0x9F, 256]) == ["", "", "\ufffd\ufffd word", ""]
    assert pieces(tokenizer, [256, 0xFF, 0xF0, 0x9F]) == [" word", "\ufffd", "", "", "\ufffd" * 2]
    for _ in range(300):
        data = bytes(rng.choices(TRICKY_BYTES, k=rng.randrange(60)))
        escaped = data.decode(errors="surrogateescape")
        expected = "".join("\ufffd" if "\udc80" <= each <= "\udcff" else each for each in escaped)
        assert "".join(pieces(tokenizer, data)) == expected, data


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        decoders.WordPiece(),
        decoders.Metaspace(),
        decoders.BPEDecoder(),
        decoders.CTC(),
        decoders.Sequence([decoders.Metaspace(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]),
    ],
    ids=lambda decoder: type(decoder).__name__,
)
def test_decoders_that_look_at_neighbours(decoder):
    tokens = ["a", "##b", "▁", "▁c", "d</w>", ".", "n't", "'", "<pad>", "|"]
    ours, oracle = of_tokens(tokens, decoder)
    rng = random.Random(0)
    for _ in range(100):
        ids = rng.choices(range(len(tokens) + 1), k=rng.randrange(50))
        assert "".join(pieces(ours, ids)) == oracle.decode(ids), ids


@pytest.mark.parametrize("name", REAL_TOKENIZERS)
def test_pieces_join_to_the_decoded_text(data_dir, name):
    tokenizer, rng = hotops.Tokenizer(real_json(data_dir, name)), random.Random(0)
    texts = ["🙂🙂", "🫨🫨", PROSE[:2000], *random_texts(30, 60, fragments=WORDS)]
    # Random ids too, but no fallback bytes: `decode` replaces a whole run for one invalid byte.
    drawn = rng.choices(range(tokenizer.vocab_size), k=1000)
    drawn = [id for id in drawn if not tokenizer.id_to_token(id).startswith("<0x")]
    for ids in [*tokenizer.encode_batch(texts), drawn]:
        for skip in (False, True):
            expected = tokenizer.decode(ids, skip_special_tokens=skip)
            assert "".join(pieces(tokenizer, ids, skip_special_tokens=skip)) == expected
    assert "\ufffd" not in "".join(pieces(tokenizer, tokenizer.encode("🙂🙂")))


def test_a_decoder_that_rewrites_returned_text_is_refused():
    decoder = decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "c")])
    stream = of_tokens(["a", "b"], decoder)[0].decode_stream()
    assert stream.step(0) == "a"
    with pytest.raises(ValueError, match="already returned, 'a', to 'c'"):
        stream.step(1)


def test_steps_take_scalars_and_sequences():
    stream = byte_level().decode_stream()
    steps = [np.int32(97), torch.tensor(97), torch.tensor([97]), [97, 98], np.array([98]), []]
    assert list(map(stream.step, steps)) == ["a", "a", "a", "ab", "b", ""]


def test_a_bad_step_changes_nothing_and_a_flush_starts_anew():
    stream = byte_level().decode_stream()
    assert stream.step(0xC3) == ""
    with pytest.raises(ValueError, match="expected 0 or more, got -100"):
        stream.step([0xA9, -100])
    with pytest.raises(TypeError, match="integers"):
        stream.step(1.5)
    assert stream.step([0xA9, 0xC3]) == "é"
    assert [stream.flush(), stream.step(97), stream.flush()] == ["\ufffd", "a", ""]


def test_cache_stats():
    tokenizer, oracle = with_oracle(trained_json())
    assert set(tokenizer.cache_stats().values()) == {0}
    words = [word for word, _ in oracle.pre_tokenizer.pre_tokenize_str(PROSE[:5000])]
    tokenizer.encode(PROSE[:5000])
    cold = tokenizer.cache_stats()
    assert (cold["words"], cold["scratches"]) == (len(words), 1)
    assert 0 < cold["entries"] <= cold["misses"] < cold["words"]
    assert cold["entries"] <= len(set(words)) < cold["bytes"]
    tokenizer.encode(PROSE[:5000])
    warm = tokenizer.cache_stats()
    assert warm["words"] == 2 * len(words)
    assert warm["misses"] - cold["misses"] < cold["misses"] / 10


def test_cache_stats_show_the_bound():
    off, small = (hotops.Tokenizer(trained_json(), cache_bytes=size) for size in (0, 8192))
    assert off.encode(PROSE, num_threads=1) == small.encode(PROSE, num_threads=1)
    assert off.cache_stats()["entries"] == 0
    assert 0 < small.cache_stats()["bytes"] <= 8192
