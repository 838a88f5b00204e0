"""Random LoRA adapters, written by PEFT."""

import peft
import torch
from transformers import AutoModelForCausalLM

TOKENS = list(range(3, 250, 9))
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
SETTINGS = {
    "all layers": {"target_modules": "all-linear", "lora_alpha": 6},
    "patterns": ATTENTION | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20}},
    "rsLoRA": ATTENTION | {"use_rslora": True, "layers_to_transform": [1]},
    "biases": ATTENTION | {"bias": "all", "lora_bias": True},
    "saved head": ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]},
    "saved embedding": ATTENTION | {"modules_to_save": ["embed_tokens"]},
    "tied and saved": ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "on both tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied and adapted": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
}


def write_adapter(folder, base, vocab_size=None, **settings):
    """Returns PEFT's logits for TOKENS."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM"} | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder)
        return model(torch.tensor([TOKENS])).logits[0].numpy()
