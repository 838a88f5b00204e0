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
        final_norm = "norm" if hasattr(model.model, "norm") else "embedding_norm"
        setattr(model.model, final_norm, torch.nn.Identity())  # or the last hidden state comes normalised
        self.states = [each[0] for each in model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states]
        stored = load_file(drafter / "model.safetensors")
        self.offsets, self.tokens = stored.get("d2t", torch.zeros(drafts.V, dtype=int)), tokens
        self.w = {"embed_tokens": model.model.embed_tokens.weight, "lm_head": model.lm_head.weight}
        self.w |= {
            name.removeprefix("logit_head.").removesuffix(".weight"): each.float() for name, each in stored.items()
        }
        config = json.loads((drafter / "config.json").read_text())
        self.config = config.get("transformer_layer_config", {}) | config | config.get("dflash_config", {})

    def chain(self):
        """Tokens, and each one's log-probability."""
        return zip(*(self.block() if "mask_token_id" in self.config else self.eagle3()), strict=True)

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
            pairs = x.chunk(2, -1) if self.config.get("rope_is_neox_style", True) else (x[..., ::2], x[..., 1::2])
            turned = torch.complex(*pairs) * torch.polar(torch.ones(1), angles)
            x = torch.cat([turned.real, turned.imag], -1)
        return x.transpose(0, 1)

    def attention(self, name, rows, seen, causal, window=None):
        self.length = len(seen)
        distances = torch.arange(len(seen))[-len(rows) :, None] - torch.arange(len(seen))
        visible = (distances.abs() < (window or len(seen))) & ((distances >= 0) | (not causal))
        values = self.heads(name, "v", seen, rotate=False) * self.config.get("attention_value_scale", 1)
        parts = self.heads(name, "q", rows), self.heads(name, "k", seen), values
        mixed = scaled_dot_product_attention(*parts, visible, enable_gqa=True).transpose(0, 1).flatten(1)
        return mixed @ self.w[f"{name}.self_attn.o_proj"].T

    def mlp(self, name, x):
        normed = self.norm(f"{name}.post_attention_layernorm", x)
        rows = self.convolve(f"{name}.mlp_conv", 0, normed, normed)
        gate, up = (rows @ self.w[f"{name}.mlp.{each}_proj"].T for each in ("gate", "up"))
        return self.convolve(f"{name}.mlp_conv", 1, (silu(gate) * up) @ self.w[f"{name}.mlp.down_proj"].T, normed)

    def convolve(self, name, side, x, normed):
        """DFlash2's, before (side 0) or after (side 1) a sublayer whose input is `normed`."""
        if f"{name}.base_kernel" not in self.w:
            return x
        taps, output = self.config["conv_kernel_size"], torch.zeros_like(x)
        dynamic = (normed @ self.w[f"{name}.kernel_projection"].T).unflatten(1, (2, taps, -1))
        weights = self.w[f"{name}.base_kernel"] + dynamic.repeat_interleave(self.config["conv_group_size"], -1)
        for slot in range(len(x)):
            for tap in range(min(taps, slot + 1)):
                output[slot] += weights[slot, side, tap] * x[slot - tap]
        return output

    def mask(self, index):
        """Whether a block drafter's layer is causal, and its window."""
        config = self.config
        if config.get("use_swa"):
            return False, config["swa_window_size"]
        sliding = "layer_types" in config and config["layer_types"][index] == "sliding_attention"
        by_default = sliding and config.get("speculators_model_type") != "dflash2"
        causal = config.get("causal_head", config.get("draft_block_causal", by_default))
        return config.get("is_causal", causal), sliding and config["sliding_window"]

    def bridge(self, layer, row, token=None, above=None):
        """DSpine's write to a row, whose predecessor is a token or the row above."""
        w = {name.removeprefix("selected_prefix_bridge."): each for name, each in self.w.items()}
        read = [*w["early_read_weights"], w["read_weight"]][layer]

        def code(h):
            return torch.nn.functional.normalize(read @ h, dim=0) * drafts.CODE**0.5

        before = code(above) if token is None else w["codebook"][token] * drafts.CODE**0.5
        gate = w["gate"] @ code(row) + w["gate.bias"] + w["predecessor_gate"] @ before
        return row + row.square().mean().sqrt() * w["feature_write_weights"][layer] @ (
            gate.sigmoid() * (w["prev"] @ before)
        )

    def block(self):
        w, config, token = self.w, self.config, self.tokens[-1]
        context = self.norm("hidden_norm", torch.cat(self.states[1:3], 1) @ w["fc"].T)
        x = w["embed_tokens"][[token] + [256] * 4] * config.get("input_embedding_scale", 1)
        for index, name in enumerate(("layers.0", "layers.1")):
            normed = self.norm(f"{name}.input_layernorm", x)
            rows = self.convolve(f"{name}.attention_conv", 0, normed, normed)
            attended = self.attention(name, rows, torch.cat([context, rows]), *self.mask(index))
            x = x + self.convolve(f"{name}.attention_conv", 1, attended, normed)
            x = unwritten = x + self.mlp(name, x)
            if "selected_prefix_code_bridge" in config:
                later = (self.bridge(index, x[slot], above=x[slot - 1]) for slot in range(2, len(x)))
                x = torch.stack([x[0], self.bridge(index, x[1], token), *later])
        shifted = config.get("shift_label") or "markov_rank" in config
        state, cell = None, torch.nn.GRUCell(drafts.H, drafts.GRU, bias=False).requires_grad_(False)
        for depth, row in enumerate(self.norm("norm", x)[0 if shifted else 1 :], 1):
            logits = w["lm_head"] @ row * config.get("output_multiplier", 1)
            if cap := config.get("final_logit_softcapping"):
                logits = cap * (logits / cap).tanh()
            if "embed_proj.0" in w:
                cell.load_state_dict({f"weight_{kind}": w[f"prefix_gru.weight_{kind}_l0"] for kind in ("ih", "hh")})
                state = cell(w["embed_tokens"][token], state)
                if depth > config.get("pure_draft_prefix_len", 0):
                    logits += w["embed_proj.2"] @ silu(w["embed_proj.0"] @ torch.cat([row, state]))
            elif config.get("markov_rank"):
                logits += w["markov_head.markov_w2"] @ w["markov_head.markov_w1"][token]
            elif "selector_rank" in config:
                code = w["candidate_selector.predecessor_codebook"][token]
                code = code * (w["candidate_selector.hidden_projection"] @ row)
                logits[logits.argsort(descending=True)[config["selector_top_k"] :]] = -torch.inf
                logits += w["candidate_selector.successor_codebook"] @ code
            elif "selected_prefix_code_bridge" in config:
                unlisted = logits.argsort(descending=True)[config["selected_prefix_last_write_refine"]["head_topk"] :]
                logits = w["lm_head"] @ self.norm("norm", self.bridge(1, unwritten[depth], token))
                logits[unlisted] = -torch.inf
            token = int(logits.argmax() + self.offsets[logits.argmax()])
            yield token, float(logits.log_softmax(0).max())

    def eagle3(self):
        w, config, tokens = self.w, self.config, self.tokens[1:]
        flat = "midlayer.hidden_norm" in w
        name = "midlayer" if flat else "layers.0"
        states = [self.states[each + 1] for each in config.get("target_layer_ids", [-1, 0, 1])]
        features = torch.cat([self.norm(f"fc_norm.{index}", each) for index, each in enumerate(states)], 1)
        features = self.norm("input_norm", features) @ w["fc"].T
        for _ in range(4):
            normed = self.norm(f"{name}.hidden_norm", features)
            rows = torch.cat([self.norm(f"{name}.input_layernorm", w["embed_tokens"][tokens]), normed], 1)
            x = normed if config.get("norm_before_residual") else features
            x = x + self.attention(name, rows, rows, causal=True, window=config.get("sliding_window"))
            last = (x + self.mlp(name, x))[-1]
            logits = w["lm_head"] @ (last if flat and config.get("norm_output") is False else self.norm("norm", last))
            logits *= config.get("logit_scale", 1)
            tokens = [*tokens, int(logits.argmax() + self.offsets[logits.argmax()])]
            passed = self.norm("norm", last) if not flat and config.get("norm_output") else last
            features = torch.cat([features, passed[None]])
            yield tokens[-1], float(logits.log_softmax(0).max())
