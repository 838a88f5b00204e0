"""Each family's reading of a config.json, against transformers' reading of the same file."""

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from draftwood import DraftwoodError
from draftwood.models.registry import FAMILIES, family_config, parse_model
from draftwood.models.tensors import decoder_shapes

YARN = {"factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "every default": {},
    "nulls": {"rope_scaling": None, "sliding_window": None, "tie_word_embeddings": False},
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "a window that is off": {"sliding_window": 100},
    "a window": {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 3},
    "old RoPE keys": {"rope_theta": 1e6, "rope_scaling": YARN | {"type": "yarn"}, "torch_dtype": "float16"},
    "new RoPE keys": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "dtype": "bfloat16"},
    "YaRN from the whole context": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    "the trained context at the top level": {"rope_scaling": LLAMA3, "original_max_position_embeddings": 1024},
    "NoPE by interval": {"no_rope_layer_interval": 3},
    "NoPE by list": {"num_hidden_layers": 3, "no_rope_layers": [0, 1, 0]},
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_a_config_means_what_it_does_in_transformers(family, name):
    ours = family_config({"model_type": family} | CONFIGS[name], "test")
    theirs = AutoConfig.for_model(
        family, **{key: dict(each) if isinstance(each, dict) else each for key, each in CONFIGS[name].items()}
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    assert decoder_shapes(ours) == {name: tuple(each.shape) for name, each in model.named_parameters()}
    assert (ours.eps, ours.stored) == (theirs.rms_norm_eps, str(theirs.dtype or torch.float32).removeprefix("torch."))
    assert ours.context == theirs.max_position_embeddings or "yarn" in str(CONFIGS[name])
    rope = type(model.model.rotary_emb)(theirs)
    for layer, their_layer in zip(ours.layers, model.model.layers, strict=True):
        attention = their_layer.self_attn
        window = theirs.sliding_window if family == "mistral" else getattr(attention, "sliding_window", None)
        assert (layer.window, layer.rope is not None) == (window or 0, bool(getattr(attention, "use_rope", True)))
        assert layer.attention_scale == pytest.approx(attention.scaling)
    spec = next(layer.rope.spec for layer in ours.layers if layer.rope)
    assert (*spec.frequencies, spec.scale) == pytest.approx((*rope.inv_freq.tolist(), rope.attention_scaling), rel=1e-6)


# What these families' defaults lack to make a model that runs.
USABLE = {"glm4_moe": {"head_dim": 128}, "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16}}
USABLE["qwen4_exp_text"] = {key: each for key, each in tiny.KINDS["qwen4"].items() if key.startswith("indexer")}
USABLE["qwen4_exp_text"] |= {"indexer_head_dim": 256}


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"phi4_multimodal"}))
def test_a_family_has_the_defaults_of_transformers(family):
    given = {"model_type": family, "num_experts": 16} | USABLE.get(family, {})
    theirs = AutoConfig.for_model(**given)
    ours, spelled_out = (family_config(each, "test") for each in (given, theirs.to_dict()))

    def described(config):
        layers = [vars(layer) | {"rope": layer.rope and layer.rope.spec} for layer in config.layers]
        return vars(config) | {"layers": layers, "mtp_layer": bool(config.mtp_layer)}

    assert described(ours) == described(spelled_out)


@pytest.mark.parametrize(("theta", "head_dim"), [(1e6, 128), (5e6, 128), (1e4, 96)])
def test_rope_frequencies_have_pytorchs_last_bit(theta, head_dim):
    """NumPy rounds one frequency of each of these the other way."""
    [layer] = family_config(
        {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": theta, "head_dim": head_dim}, ""
    ).layers
    assert (
        list(layer.rope.spec.frequencies) == (1 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)).tolist()
    )


@pytest.mark.parametrize(
    "change",
    [{"hidden_act": "gelu"}, {"partial_rotary_factor": 0.5}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}],
    ids=str,
)
def test_a_variant_that_our_layer_lacks_goes_to_transformers(change):
    assert [parse_model({"model_type": "smollm3"} | each, "").wrapped for each in ({}, change)] == [False, True]


def test_only_a_family_that_reads_per_layer_config_accepts_it():
    changes = {"per_layer_config": {"0": {"head_dim": 32}}}
    assert family_config({"model_type": "gemma4_unified_text"} | changes, "test").layers[0].head_dim == 32
    with pytest.raises(DraftwoodError, match="per_layer_config is unsupported for gemma3_text"):
        family_config({"model_type": "gemma3_text"} | changes, "test")


def test_the_families_whose_rope_settings_a_drafter_can_copy():
    llama_like = {
        each for each in FAMILIES if family_config({"model_type": each, **USABLE.get(each, {})}, "").llama_like
    }
    assert llama_like == {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"no_rope_layers": [1, 0]}, "no_rope_layers must be a list with an entry for each of the 36"),
        ({"attention_bias": "false"}, "attention_bias must be true or false"),
        ({"rope_theta": "large"}, "rope_theta must be a number"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "not finite"),
        ({"rope_theta": 0}, "not finite"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be"),
    ],
    ids=str,
)
def test_a_bad_value_is_named(change, message):
    with pytest.raises(DraftwoodError, match=f"config.json of test: .*{message}"):
        parse_model({"model_type": "smollm3"} | change, "test")
