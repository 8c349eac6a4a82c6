"""examples/pretrain.py, and that no example needs more than hotops's public API."""

import ast
import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
import pytest
import torch

import hotops
import pretrain

EXAMPLES = Path(pretrain.__file__).parent
TEXT = "\n".join(topics.values())[:20_000]


def test_saves_a_model_that_has_learned_the_text(device, tmp_path, monkeypatch, capsys):
    sizes = {"VOCAB_SIZE": 300, "CONTEXT": 16, "WIDTH": 48, "LAYERS": 1, "STEPS": 150}
    for name, value in sizes.items():
        monkeypatch.setattr(pretrain, name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.write_text(TEXT, encoding="utf-8")
    pretrain.pretrain(text, out)
    assert re.search(r"step +150 +loss .*Sample:", capsys.readouterr().out, re.DOTALL)

    model = pretrain.GPT(300)
    model.load_state_dict(torch.load(out / "model.pt"))
    ids = torch.tensor(hotops.Tokenizer.from_file(out / "tokenizer.json").encode(TEXT))
    rows = ids.unfold(0, 17, 17)
    hidden = model(rows[:, :-1])
    loss = torch.nn.functional.cross_entropy((hidden @ model.embedding.weight.T).mT, rows[:, 1:])
    assert loss < torch.special.entr(ids.bincount() / len(ids)).sum()  # Beats counting tokens.
    torch.testing.assert_close(model(rows[:, :5]), hidden[:, :5])  # Sees no later token.

    with pytest.raises(FileExistsError):
        pretrain.pretrain(text, out)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    for name, value in {
        "CONTEXT": 16,
        "WIDTH": 48,
        "LAYERS": 1,
        "STEPS": 60,
        "SAVE_EVERY": 5,
    }.items():
        monkeypatch.setattr(pretrain, name, value)
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in TEXT.split("\n\n")]
    for index in range(2):
        content = pyarrow.compress("".join(lines[index::2]).encode(), "zstd", True)
        Path(f"corpus/{index}.jsonl.zst").write_bytes(content)


def test_the_manuals_three_commands_lead_to_a_falling_loss(device, corpus, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    page = (EXAMPLES.parent / "docs" / "pretraining.md").read_text()
    *commands, last = map(shlex.split, re.search(r"```sh\n(.*?)\n```", page, re.S)[1].splitlines())
    assert len(commands) == 2
    for words in commands:
        monkeypatch.setattr(sys, "argv", words[2:])
        runpy.run_module(words[2], run_name="__main__")
    assert last[1] == "examples/pretrain.py"
    pretrain.main(last[2:])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)\n", capsys.readouterr().out)]
    assert max(losses[-3:]) < losses[0] - 0.7
    assert Path(last[3], "tokenizer.json").read_bytes() == Path("bpe.json").read_bytes()


def test_records_are_read_as_documents(corpus):
    tokenizer, batches = pretrain.from_text(Path("corpus/0.jsonl.zst"), None, "cpu")
    documents = TEXT.split("\n\n")[::2]
    ids, positions = map(torch.cat, zip(*(next(batches) for _ in range(5)), strict=True))
    assert (positions[:, 1:] == 0).any()
    for row, places in zip(ids, positions, strict=True):
        for part in row.tensor_split((places == 0).nonzero()[:, 0]):
            assert any(tokenizer.decode(part).strip("\ufffd") in text for text in documents)


def test_a_token_sees_only_its_own_document():
    model, ids = pretrain.GPT(50), torch.randint(50, (1, 7))
    hidden = model(ids, torch.tensor([[5, 6, 7, 0, 1, 2, 3]]))
    torch.testing.assert_close(hidden, torch.cat([model(ids[:, :3]), model(ids[:, 3:])], 1))


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.py")), ids=lambda path: path.stem)
def test_an_example_uses_only_the_public_api(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    assert not [name for name in names if re.match(r"hotops(\.\w+)*\._", name)]
