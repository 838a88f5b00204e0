"""The draft networks' greedy chains in plain PyTorch, with no cache, on transformers' hidden states."""

import json

import drafts
import torch
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM


class Reference:
    def __init__(self, target, drafter, tokens):
        model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)
        model.model.norm = torch.nn.Identity()  # or the last hidden state comes normalised
        self.states = [each[0] for each in model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states]
        stored = load_file(drafter / "model.safetensors")
        self.offsets, self.tokens = stored.get("d2t"), tokens
        self.w = {"embed_tokens": model.model.embed_tokens.weight, "lm_head": model.lm_head.weight}
        self.w |= {
            name.removeprefix("logit_head.").removesuffix(".weight"): each.float() for name, each in stored.items()
        }
        config = json.loads((drafter / "config.json").read_text())
        self.config = config | config.get("dflash_config", {})

    def chain(self):
        """Tokens, and each one's log-probability."""
        return zip(*(self.block() if self.offsets is None else self.eagle3()), strict=True)

    def norm(self, name, x):
        return self.w[name] * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() if name in self.w else x

    def heads(self, layer, kind, x, rotate=True):
        """The rows of x are the last of a sequence that has `self.length` positions."""
        x = self.norm(
            f"{layer}.self_attn.{kind}_norm",
            (x @ self.w[f"{layer}.self_attn.{kind}_proj"].T).unflatten(1, (-1, drafts.HEAD)),
        )
        if rotate:
            angles = torch.arange(self.length)[-len(x) :, None, None] * 5000 ** (
                -torch.arange(0, drafts.HEAD, 2) / drafts.HEAD
            )
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(1), angles)
            x = torch.cat([turned.real, turned.imag], -1)
        return x.transpose(0, 1)

    def layer(self, name, residual, rows, seen, causal):
        self.length = len(seen)
        parts = self.heads(name, "q", rows), self.heads(name, "k", seen), self.heads(name, "v", seen, rotate=False)
        mixed = scaled_dot_product_attention(*parts, is_causal=causal, enable_gqa=True).transpose(0, 1).flatten(1)
        x = residual + mixed @ self.w[f"{name}.self_attn.o_proj"].T
        gate, up = (
            self.norm(f"{name}.post_attention_layernorm", x) @ self.w[f"{name}.mlp.{each}_proj"].T
            for each in ("gate", "up")
        )
        return x + (silu(gate) * up) @ self.w[f"{name}.mlp.down_proj"].T

    def block(self):
        w, config, token = self.w, self.config, self.tokens[-1]
        context = self.norm("hidden_norm", torch.cat(self.states[1:3], 1) @ w["fc"].T)
        x = w["embed_tokens"][[token] + [256] * 4]
        for name in ("layers.0", "layers.1"):
            rows = self.norm(f"{name}.input_layernorm", x)
            x = self.layer(name, x, rows, torch.cat([context, rows]), causal=False)
        shifted = config.get("shift_label") or "markov_rank" in config
        state, cell = None, torch.nn.GRUCell(drafts.H, drafts.GRU, bias=False).requires_grad_(False)
        for depth, row in enumerate(self.norm("norm", x)[0 if shifted else 1 :], 1):
            logits = w["lm_head"] @ row
            if "embed_proj.0" in w:
                cell.load_state_dict({f"weight_{kind}": w[f"prefix_gru.weight_{kind}_l0"] for kind in ("ih", "hh")})
                state = cell(w["embed_tokens"][token], state)
                if depth > config.get("pure_draft_prefix_len", 0):
                    logits += w["embed_proj.2"] @ silu(w["embed_proj.0"] @ torch.cat([row, state]))
            elif config.get("markov_rank"):
                logits += w["markov_head.markov_w2"] @ w["markov_head.markov_w1"][token]
            token = int(logits.argmax())
            yield token, float(logits.log_softmax(0).max())

    def eagle3(self):
        w, config, tokens = self.w, self.config, self.tokens[1:]
        flat = "speculators_model_type" not in config
        name = "midlayer" if flat else "layers.0"
        features = torch.cat([self.norm(f"fc_norm.{index}", each) for index, each in enumerate(self.states)], 1)
        features = self.norm("input_norm", features) @ w["fc"].T
        for _ in range(4):
            normed = self.norm(f"{name}.hidden_norm", features)
            rows = torch.cat([self.norm(f"{name}.input_layernorm", w["embed_tokens"][tokens]), normed], 1)
            last = self.layer(
                name, normed if config.get("norm_before_residual") else features, rows, rows, causal=True
            )[-1]
            logits = w["lm_head"] @ (last if flat and config.get("norm_output") is False else self.norm("norm", last))
            tokens = [*tokens, int(logits.argmax() + self.offsets[logits.argmax()])]
            passed = self.norm("norm", last) if not flat and config.get("norm_output") else last
            features = torch.cat([features, passed[None]])
            yield tokens[-1], float(logits.log_softmax(0).max())
