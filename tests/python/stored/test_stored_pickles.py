"""Whole objects that the first release pickled still open, and compute what they did then."""

import importlib
import io
from pathlib import Path

import pytest
import torch
from pickled_objects import OBJECTS

from hotops._moved_modules import MOVED_MODULES
from profiled import op_names


@pytest.mark.parametrize("is_stored_again", [False, True])
@pytest.mark.parametrize("name", OBJECTS)
def test_pickles_of_the_first_release(name, is_stored_again):
    objects, results = torch.load(Path(__file__).with_name("v1_pickles.pt"), weights_only=False)
    stored = objects[name]
    if is_stored_again:
        torch.save(stored, file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    _, use = OBJECTS[name]
    torch.testing.assert_close(use(stored), results[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("old", MOVED_MODULES)
def test_each_moved_name_is_found(old):
    module = importlib.import_module(old)
    assert all(callable(getattr(module, name)) for name in MOVED_MODULES[old])
    assert not hasattr(module, "another_name")


def test_a_patched_model_comes_back_patched():
    model, x, expected = torch.load(Path(__file__).parent / "v1_patched.pt", weights_only=False)
    torch.testing.assert_close(model(x), expected)
    assert "hotops::rms_norm" in op_names(lambda: model(x))
