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
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "hyper_connection_mixer": "hyper_connection_mixer",
}

_LAST_LAYER_NAMES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.requires_grad_(False)


class _NemotronHead(torch.nn.Module):
    """transformers has none. Its checkpoints have these modules, which NVIDIA's recipe runs in this order."""

    def __init__(self, model):
        super().__init__()
        first, last = (model.config.layer_types.index(kind) for kind in ("full_attention", "moe"))
        self.layers = torch.nn.ModuleList(copy.deepcopy(model.model.layers[index]) for index in (first, last))
        for layer, name in ((0, "enorm"), (0, "hnorm"), (1, "final_layernorm")):
            setattr(self.layers[layer], name, copy.deepcopy(model.model.norm_f))
        self.layers[0].eh_proj = torch.nn.Linear(2 * model.config.hidden_size, model.config.hidden_size, bias=False)

    def forward(self, embedded, hidden, _rotations, mask, *_):
        first, last = self.layers
        x = first.eh_proj(torch.cat([first.enorm(embedded), first.hnorm(hidden)], -1))
        return last.final_layernorm(last(first(x, attention_mask=mask)))


def _stored_name(config, name):
    module, _, rest = name.partition(".")
    if config.model_type == "nemotron_h":
        return f"mtp.{name}"
    if config.model_type.startswith("qwen"):
        return f"mtp.{_MTP_NAMES[module]}.{rest}"
    return ".".join(filter(None, [f"model.layers.{config.num_hidden_layers}", _LAST_LAYER_NAMES.get(module), rest]))


def _one_by_one(tensors):
    """Only Qwen3.5's checkpoints stack the experts."""
    for name, tensor in tensors.items():
        stem, _, stack = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{stem}.{expert}.{part}.weight", matrix.clone()


def add_mtp_head(folder):
    """Returns it as transformers' `MtpLayer`."""
    from transformers.modeling_layers import MtpLayer, MtpLayerHC

    config = (model := reference(folder)).config
    if config.model_type == "nemotron_h":
        head = _NemotronHead(model)
    elif config.model_type.startswith("qwen4"):
        mixer = model.model.hyper_connection_mixer
        classes = type(model.model.layers[0]), type(mixer.hc_norm), type(mixer)
        head = MtpLayerHC(config, *classes, config.layer_types.index("indexed_attention"))
    else:
        index = config.layer_types.index("full_attention") if config.model_type.startswith("qwen") else -1
        head = MtpLayer(config, type(model.model.layers[0]), type(model.model.norm), index % config.num_hidden_layers)
    torch.manual_seed(3)
    for parameter in head.requires_grad_(False).state_dict().values():
        parameter.copy_((0.2 * torch.randn_like(parameter)).bfloat16())
    tensors = {_stored_name(config, name): each.bfloat16() for name, each in head.state_dict().items()}
    tensors = tensors if config.model_type.startswith("qwen3_5") else dict(_one_by_one(tensors))
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})
    return head


def _stream_mtp_logprobs(model, head, tokens, path):
    """Each step takes the streams before their last read."""
    streams = []
    hooks = [
        each.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: streams.append(x[0]))
        for each in (model.model, head)
    ]
    model.model(torch.tensor([tokens[:-1]]))
    hidden, tokens = streams.pop(), tokens[1:]
    for token in [*path, None]:
        positions = torch.arange(len(tokens))[None]
        rotations = model.model.rotary_emb(hidden, positions.expand(3, 1, -1))
        counts = torch.arange(len(tokens) + 1)[None]  # the form that its mask takes
        output = head(model.model.embed_tokens(torch.tensor([tokens])), hidden, rotations, counts, positions, None)
        hidden, tokens = torch.cat([hidden, streams.pop()[:, -1:]], 1), [*tokens, token]
    for hook in hooks:
        hook.remove()
    return model.lm_head(output[0, -1]).log_softmax(0)


def mtp_logprobs(folder, head, tokens, path):
    """Of the children of the node that `path` leads to."""
    model = reference(folder)
    if model.config.model_type.startswith("qwen4"):
        return _stream_mtp_logprobs(model, head, tokens, path)
    hidden, tokens = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:]
    for token in [*path, None]:
        positions = torch.arange(len(tokens))[None]
        axes = positions.expand(3, 1, -1) if model.config.model_type.startswith("qwen3_5") else positions
        rotations = model.model.rotary_emb(hidden, axes) if hasattr(model.model, "rotary_emb") else None
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        output = head(model.get_input_embeddings()(torch.tensor([tokens])), hidden, rotations, mask, positions, None)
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
