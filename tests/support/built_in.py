"""Tiny MTP heads and Gemma 4 assistants, with what transformers drafts from them."""

import copy

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.requires_grad_(False)


def add_mtp_head(folder):
    """Returns it as transformers' `MtpLayer`."""
    from transformers.modeling_layers import MtpLayer

    model = reference(folder)
    index = model.config.layer_types.index("full_attention")
    head = MtpLayer(model.config, type(model.model.layers[0]), type(model.model.norm), index).requires_grad_(False)
    torch.manual_seed(3)
    for parameter in head.parameters():
        parameter.copy_((0.2 * torch.randn_like(parameter)).bfloat16())
    names = (name.partition(".") for name in head.state_dict())
    tensors = {f"mtp.{_MTP_NAMES[a]}.{b}": head.state_dict()[f"{a}.{b}"].bfloat16() for a, _, b in names}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})
    return head


def mtp_logprobs(folder, head, tokens, path):
    """Of the children of the node that `path` leads to."""
    model = reference(folder)
    hidden, tokens = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:]
    for token in [*path, None]:
        positions = torch.arange(len(tokens))[None]
        rotations = model.model.rotary_emb(hidden, positions.expand(3, 1, -1))
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        output = head(model.model.embed_tokens(torch.tensor([tokens])), hidden, rotations, mask, positions, None)
        hidden, tokens = torch.cat([hidden, output[:, -1:]], 1), [*tokens, token]
    return model.lm_head(output[0, -1]).log_softmax(0)


def write_assistant(folder, kind, ordered):
    shared = ("head_dim", "global_head_dim", "sliding_window", "attention_k_eq_v", "num_global_key_value_heads")
    text = tiny.SIZES | {key: value for key, value in tiny.KINDS[kind].items() if key in shared}
    text |= {"hidden_size": 36, "num_attention_heads": 4, "num_hidden_layers": 3, "pad_token_id": None}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
    settings = {"use_ordered_embeddings": ordered, "num_centroids": 37, "centroid_intermediate_top_k": 5}
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=copy.deepcopy(text), backbone_hidden_size=60, **settings
    )
    torch.manual_seed(2)
    model = AutoModelForCausalLM.from_config(config)
    tiny.randomize(model, noise=0.1)
    if ordered:
        model.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCAB_SIZE))
    model.bfloat16().save_pretrained(folder)
    return folder


def assistant_logprobs(target, folder, tokens, path):
    model, assistant = reference(target), reference(folder)
    output = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
    hidden, states = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
    states["sliding_attention"] = [each[:, :, -model.config.sliding_window :] for each in states["sliding_attention"]]
    for token in [tokens[-1], *path]:
        inputs = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
        step = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=states)
        hidden, logits = step.last_hidden_state, step.logits[0, 0]
    filler = (logits == logits.min()) & assistant.config.use_ordered_embeddings  # tokens outside the best clusters
    return logits.masked_fill(filler, -torch.inf).log_softmax(0)
