"""GPT-2's printable spelling of bytes, in which byte-level vocabularies are written."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_CHARACTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + i) for i, byte in enumerate(_OTHERS)
}
_BYTE_OF = {character: byte for byte, character in _CHARACTER_OF.items()}


def spelling(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def spelled_bytes(token: str) -> bytes:
    """A token with any character outside the alphabet stands for itself."""
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()
