"""Tiny random draft networks in the public layouts, for the target of `tiny`."""

import json

import tiny
import torch
from safetensors.torch import save_file

H, I, V, HEADS, KV, HEAD, DRAFT_V, GRU, CODE = 60, 50, tiny.VOCAB_SIZE, 4, 2, 12, 100, 21, 13  # noqa: E741
LAYER = {
    "hidden_size": H,
    "intermediate_size": I,
    "vocab_size": V,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV,
    "head_dim": HEAD,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000,
    "max_position_embeddings": 512,
    "dtype": "bfloat16",
}
BLOCK = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2, "num_target_layers": 2, "block_size": 5}
NESTED = {"mask_token_id": 256, "target_layer_ids": [0, 1]}
DOMINO = {"projector_type": "domino", "gru_hidden_dim": GRU, "emb_dim": CODE}
MARKOV = {"markov_rank": CODE, "markov_head_type": "vanilla", "enable_confidence_head": True}
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 10, "selector_rank": CODE, "selector_top_k": 6}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3, "use_sliding_window": True}
SCALES = {"input_embedding_scale": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 4.0}
BLOCK_SPECULATORS = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": LAYER | SLIDING | {"model_type": "llama", "num_hidden_layers": 2, "sliding_window": 9},
    "draft_vocab_size": DRAFT_V,
    "aux_hidden_state_layer_ids": [1, 2],
    "block_size": 5,
    "mask_token_id": 256,
}
EAGLE_LAYER = LAYER | {"model_type": "llama", "num_hidden_layers": 1}
EAGLE_WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 5}
FLAT = EAGLE_LAYER | {"draft_vocab_size": DRAFT_V, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}}
SPECULATORS = {
    "speculators_model_type": "eagle3",
    "transformer_layer_config": EAGLE_LAYER,
    "draft_vocab_size": DRAFT_V,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
}


def layer(prefix, inputs=H, qk_norm=True):
    shapes = {"input_layernorm": [H], "post_attention_layernorm": [H], "self_attn.o_proj": [H, HEADS * HEAD]}
    shapes |= {f"self_attn.{name}_proj": [heads * HEAD, inputs] for name, heads in (("q", HEADS), ("k", KV), ("v", KV))}
    shapes |= {"mlp.gate_proj": [I, H], "mlp.up_proj": [I, H], "mlp.down_proj": [H, I]}
    shapes |= {"self_attn.q_norm": [HEAD], "self_attn.k_norm": [HEAD]} if qk_norm else {}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def eagle(prefix):
    shapes = {"fc.weight": [H, 3 * H], f"{prefix}.hidden_norm.weight": [H], "norm.weight": [H]}
    return shapes | {"lm_head.weight": [DRAFT_V, H]} | layer(prefix, 2 * H, qk_norm=False)


BACKBONE = (
    {"fc.weight": [H, 2 * H], "hidden_norm.weight": [H], "norm.weight": [H]} | layer("layers.0") | layer("layers.1")
)
GRU_HEAD = {
    "prefix_gru.weight_ih_l0": [3 * GRU, H],
    "prefix_gru.weight_hh_l0": [3 * GRU, GRU],
    "embed_proj.0.weight": [CODE, H + GRU],
    "embed_proj.2.weight": [V, CODE],
}
MARKOV_HEAD = {f"markov_head.markov_w{index}.weight": [V, CODE] for index in (1, 2)}
MARKOV_HEAD |= {"confidence_head.proj.weight": [1, H + CODE], "confidence_head.proj.bias": [1]}
EMBEDDING = {"embed_tokens.weight": [V, H]}
DRAFT_HEAD = {"lm_head.weight": [DRAFT_V, H]}
DFLASH2 = {
    f"layers.{index}.{sublayer}_conv.{name}": shape
    for index in range(2)
    for sublayer in ("attention", "mlp")
    for name, shape in (("base_kernel", [2, 3, H]), ("kernel_projection.weight", [2 * 3 * H // 10, H]))
}
DFLASH2 |= {f"candidate_selector.{name}_codebook": [V, CODE] for name in ("predecessor", "successor")}
DFLASH2 |= {"candidate_selector.hidden_projection.weight": [CODE, H]}
RANK = 17
BRIDGE = {f"{name}.weight": [RANK, CODE] for name in ("gate", "predecessor_gate", "prev")} | {"gate.bias": [RANK]}
BRIDGE |= {"codebook": [V, CODE], "early_read_weights": [1, CODE, H], "read_weight": [CODE, H]}
BRIDGE |= {"feature_write_weights": [2, H, RANK], "out.weight": [CODE, RANK], "write_version": []}
DSPINE = {
    "draft_block_causal": True,
    "selected_prefix_code_bridge": {"code_size": CODE, "rank": RANK, "eps": 1e-6},
    "selected_prefix_feature_layers": [1, 2],
    "selected_prefix_feature_write_mode": "independent",
    "selected_prefix_gt_training": True,
    "selected_prefix_last_write_refine": {"kind": "exact_sender", "version": 1, "head_topk": 6},
}

LAYOUTS = {
    "dflash": (BLOCK | {"dflash_config": NESTED}, BACKBONE),
    "domino": (
        BLOCK | {"dflash_config": NESTED | DOMINO | {"shift_label": True, "pure_draft_prefix_len": 1}},
        BACKBONE | GRU_HEAD,
    ),
    "early domino": (
        BLOCK | {"dflash_config": NESTED | DOMINO | {"projector_type": "causal_v5"}},
        BACKBONE | {f"logit_head.{name}": shape for name, shape in GRU_HEAD.items()},
    ),
    "dspark": (BLOCK | {"dflash_config": NESTED | MARKOV | {"projector_type": "dspark"}}, BACKBONE | MARKOV_HEAD),
    "deepseek dspark": (
        BLOCK | NESTED | MARKOV | {"architectures": ["Qwen3DSparkModel"]},
        BACKBONE | MARKOV_HEAD | EMBEDDING | {"lm_head.weight": [V, H]},
    ),
    "deepseek dflash": (BLOCK | NESTED | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}, BACKBONE),
    "sliding dflash": (BLOCK | SLIDING | {"dflash_config": NESTED}, BACKBONE),
    "jetspec": (BLOCK | {"dflash_config": NESTED | {"causal_head": True}}, BACKBONE),
    "dflash with options": (
        BLOCK
        | {"rope_is_neox_style": False}
        | {"dflash_config": NESTED | {"use_swa": True, "swa_window_size": 4, "attention_value_scale": 0.7}},
        BACKBONE,
    ),
    "dflash2": (
        BLOCK
        | SLIDING
        | {"architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": NESTED | SELECTOR | SCALES},
        BACKBONE | DFLASH2,
    ),
    "dspine": (
        BLOCK | {"architectures": ["DSpineDraftModel"], "dflash_config": NESTED | DSPINE},
        BACKBONE | {f"selected_prefix_bridge.{name}": shape for name, shape in BRIDGE.items()},
    ),
    "speculators dflash": (BLOCK_SPECULATORS, BACKBONE | DRAFT_HEAD),
    "speculators dflash2": (
        BLOCK_SPECULATORS | SELECTOR | {"speculators_model_type": "dflash2", "draft_vocab_size": V},
        BACKBONE | DFLASH2,
    ),
    "speculators dspark": (
        BLOCK_SPECULATORS | MARKOV | {"speculators_model_type": "dspark", "sample_from_anchor": True},
        BACKBONE | DRAFT_HEAD | MARKOV_HEAD | {"markov_head.markov_w2.weight": [DRAFT_V, CODE]},
    ),
    "deepseek eagle3": (
        EAGLE_LAYER | {"architectures": ["Qwen3Eagle3Model"], "model_type": "qwen3", "target_layer_ids": [0, 1]},
        eagle("layers.0") | layer("layers.0", 2 * H) | EMBEDDING | {"fc.weight": [H, 2 * H], "lm_head.weight": [V, H]},
    ),
    "eagle3": (FLAT, eagle("midlayer")),
    "eagle3 for phi4": (FLAT | {"model_type": "phi3", "architectures": ["LlamaForCausalLMEagle3"]}, eagle("midlayer")),
    "eagle3 with options": (
        FLAT | {"fc_norm": True, "norm_output": False, "logit_scale": 0.5, "rope_is_neox_style": False},
        eagle("midlayer") | {f"fc_norm.{index}.weight": [H] for index in range(3)},
    ),
    "speculators": (
        SPECULATORS | {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
        eagle("layers.0") | EMBEDDING | {"input_norm.weight": [3 * H]},
    ),
}


def write_drafter(folder, layout, edit=lambda config, tensors: None):
    config, shapes = json.loads(json.dumps(LAYOUTS[layout]))
    random = torch.Generator().manual_seed(1)
    tensors = {
        name: (0.3 * torch.randn(shape, generator=random) + (len(shape) == 1)).bfloat16()
        for name, shape in shapes.items()
    }
    if config.get("draft_vocab_size", V) < V:
        ids = torch.randperm(V, generator=random)[:DRAFT_V].sort().values
        tensors |= {"d2t": ids - torch.arange(DRAFT_V), "t2d": torch.isin(torch.arange(V), ids)}
    if layout == "dspine":
        tensors["selected_prefix_bridge.out.weight"].zero_()
        tensors["selected_prefix_bridge.write_version"] = torch.tensor(1)
    edit(config, tensors)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
