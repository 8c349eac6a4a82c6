"""No way of loading a saved model drops its Engram layers."""

import peft
import pytest
import torch
import transformers
from attached_models import plain_model, small_hasher, tokens, with_memory
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM, modeling_utils

from hotops import ngram
from hotops.ngram import attach, from_pretrained

REPO = "someone/model"
REFUSAL = r"hotops\.ngram\.from_pretrained"
PLACES = [{}, {"revision": "shards"}, {"revision": "nested", "subfolder": "inner"}]


@pytest.fixture(scope="module")
def saved():
    return with_memory("llama")


@pytest.fixture(scope="module")
def cache(tmp_path_factory, saved):
    """A Hub cache that holds one repository."""
    root = tmp_path_factory.mktemp("hub")
    repo = root / f"models--{REPO.replace('/', '--')}"
    (repo / "refs").mkdir(parents=True)

    def snapshot(revision):
        commit = revision.encode().hex().ljust(40, "0")
        (repo / "refs" / revision).write_text(commit)
        return repo / "snapshots" / commit

    saved.save_pretrained(snapshot("main"))
    saved.save_pretrained(snapshot("shards"), max_shard_size="20KB")
    saved.save_pretrained(snapshot("nested") / "inner")
    plain_model("llama").save_pretrained(snapshot("nested"))
    saved.config.save_pretrained(snapshot("pickle"))
    torch.save(saved.state_dict(), snapshot("pickle") / "pytorch_model.bin")
    return root


@pytest.fixture
def hub(cache, monkeypatch):
    """The options that read that cache, in a process that has loaded nothing from it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("hotops.ngram._transformers.load_guard._loaders", {})
    inherited = vars(transformers.PreTrainedModel)["from_pretrained"]
    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", inherited)
    return {"cache_dir": str(cache), "local_files_only": True}


def plain_config():
    config = plain_model("llama").config
    config.architectures = ["LlamaForCausalLM"]
    return config


@pytest.mark.parametrize("place", [*PLACES, {"revision": "pickle"}], ids=str)
def test_a_hub_id_with_a_plain_config(hub, saved, place):
    for loader in AutoModelForCausalLM, transformers.AutoModel, LlamaForCausalLM:
        with pytest.raises(ValueError, match=REFUSAL):
            loader.from_pretrained(REPO, config=plain_config(), **hub, **place)
    ids = tokens(2, 9)
    for loader in ngram, LlamaForCausalLM:  # The second works once the first has loaded it.
        loaded = loader.from_pretrained(REPO, config=plain_config(), **hub, **place)
        assert torch.equal(loaded(ids).logits, saved(ids).logits)


def test_only_the_chosen_subfolder_counts(tmp_path, saved):
    plain_model("llama").save_pretrained(tmp_path / "plain")
    saved.save_pretrained(tmp_path)
    saved.save_pretrained(tmp_path / "plain" / "inner")
    LlamaForCausalLM.from_pretrained(tmp_path, subfolder="plain")
    for path, options in (tmp_path, {}), (tmp_path / "plain", {"subfolder": "inner"}):
        with pytest.raises(ValueError, match=REFUSAL):
            LlamaForCausalLM.from_pretrained(path, config=plain_config(), **options)
    with pytest.raises(ValueError, match=REFUSAL):
        LlamaForCausalLM.from_pretrained(tmp_path, config=str(tmp_path / "plain"))


def test_a_state_dict_in_place_of_a_path(saved):
    with pytest.raises(ValueError, match=REFUSAL):
        LlamaForCausalLM.from_pretrained(None, config=plain_config(), state_dict=saved.state_dict())


def test_a_pipeline(hub):
    del hub["local_files_only"]  # It passes its own.
    with pytest.raises(ValueError, match=REFUSAL):
        transformers.pipeline("text-generation", REPO, config=plain_config(), model_kwargs=hub)


def test_an_adapter_that_names_its_base(tmp_path, hub):
    model = peft.get_peft_model(plain_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    model.peft_config["default"].base_model_name_or_path = REPO
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(ValueError, match=REFUSAL):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager", **hub)
    with pytest.raises(ValueError, match=REFUSAL):
        LlamaForCausalLM.from_pretrained(tmp_path, config=plain_config(), **hub)


@pytest.mark.parametrize("place", PLACES[1:], ids=str)
def test_a_reference_loaded_by_the_id_alone_is_not_another_model(hub, place):
    """TRL's trainers pass on neither the revision nor the subfolder."""
    policy = from_pretrained(REPO, **hub, **place)
    for options in {}, {"revision": None}:
        with pytest.raises(ValueError, match=r"was loaded with .*revision"):
            type(policy).from_pretrained(policy.config.name_or_path, **hub, **options)
    plain = type(policy).from_pretrained(REPO, revision="nested", subfolder="", **hub)
    assert "Engram" not in repr(plain)


def test_deepspeeds_loader(saved):
    with pytest.raises(ValueError, match=REFUSAL):
        modeling_utils._load_state_dict_into_zero3_model(plain_model("llama"), saved.state_dict())


def test_the_loader_of_distributed_checkpoints(tmp_path, saved):
    if not hasattr(modeling_utils, "get_distributed_checkpoint_dir"):
        pytest.skip("this transformers reads no distributed checkpoints")
    saved.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(
        tmp_path / "shard-00001-model-00001-of-00001.safetensors"
    )
    with pytest.raises(ValueError, match=REFUSAL):
        LlamaForCausalLM.from_pretrained(tmp_path, config=plain_config())


@pytest.mark.parametrize("options", [None, {"bias": False}, {"conv_kernel": 0}], ids=str)
def test_a_lenient_load_state_dict(tmp_path, saved, options):
    """As Trainer resumes, and as accelerate loads a checkpoint."""
    saved.save_pretrained(tmp_path)
    model, weights = plain_model("llama"), load_file(tmp_path / "model.safetensors")
    if options is not None:
        attach(model, small_hasher(), 4, **options)
    before = model.model.embed_tokens.weight.clone()
    with pytest.raises(RuntimeError, match=r"no place for .* Engram layers"):
        model.load_state_dict(weights, strict=False)
    assert torch.equal(model.model.embed_tokens.weight, before)
    model.load_state_dict({k: v for k, v in weights.items() if "engram" not in k}, strict=False)
    assert torch.equal(model.model.embed_tokens.weight, saved.model.embed_tokens.weight)
