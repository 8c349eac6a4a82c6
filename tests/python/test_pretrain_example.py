"""examples/pretrain.py, and that no example needs more than hotops's public API."""

import ast
import re
from pathlib import Path
from pydoc_data.topics import topics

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
