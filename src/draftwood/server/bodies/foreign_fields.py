"""The fields of other servers, and of our other routes, that a generating route may not declare.

A field that a route does declare never reaches these tables.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

from draftwood.server.bodies.base import Refused


@dataclass(frozen=True)
class _Between:
    least: float = -math.inf
    most: float = math.inf

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.least <= value <= self.most


class _UsualOrder:
    """llama.cpp's `samplers`, as names or as their letters. Clients send its default order, which we take as unset."""

    def __contains__(self, value: object) -> bool:
        letters = {"top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t", "temp": "t"}
        if isinstance(value, list):
            value = value and "".join(letters.get(str(name).replace("-", "_"), "?") for name in value)
        return not value or "".join(each for each in str(value) if each in "kpmt") in ("kpmt", "tkpm")


_OFF, _NEVER = (False,), ()  # False equals 0
# Those that would change the answer, each with the values that would not.
REFUSED: Refused = {
    # OpenAI's.
    "n": (1,),
    "best_of": (1,),
    "audio": _NEVER,
    "modalities": (["text"], []),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    "web_search_options": _NEVER,
    "moderation": _NEVER,
    "suffix": ("",),
    "truncation": ("disabled",),
    # Anthropic's.
    **dict.fromkeys(("container", "compaction", "thread", "resumption"), _NEVER),
    "mcp_servers": ([],),
    "context_management": ([], {}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    # vLLM's.
    "use_beam_search": _OFF,
    "length_penalty": (1,),
    "bad_words": ([],),
    "allowed_token_ids": _NEVER,
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": ({}, {"max_pattern_size": 0}),
    "truncate_prompt_tokens": _NEVER,
    "include_stop_str_in_output": _OFF,
    "spaces_between_special_tokens": (True,),
    "return_tokens_as_token_ids": _OFF,
    "return_token_ids": _OFF,
    "return_prompt_text": _OFF,
    "guided_whitespace_pattern": _NEVER,
    "structural_tag": _NEVER,
    "prompt_embeds": _NEVER,
    "include_reasoning": (True,),
    "chat_template": _NEVER,
    "documents": ([],),
    "previous_input_messages": ([],),
    "watermarking": _OFF,
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    # llama.cpp's.
    "mirostat": _OFF,
    "mirostat_mode": _OFF,  # as its Python bindings spell it
    "dry_multiplier": _OFF,
    "xtc_probability": _OFF,
    "typical_p": _Between(least=1),
    "tfs_z": _Between(least=1),
    "top_n_sigma": _Between(most=0),
    "dynatemp_range": _Between(most=0),
    "adaptive_target": _Between(most=-math.ulp(0)),
    "min_keep": (0, 1),
    "samplers": _UsualOrder(),
    "n_indent": _OFF,
    "t_max_predict_ms": _Between(most=0),
    "lora": ([],),
    "grammar_lazy": _OFF,
    "preserved_tokens": ([],),
    "post_sampling_probs": _OFF,
    "return_tokens": _OFF,
    "response_fields": ([],),
    "reasoning_budget_tokens": (-1,),
    "thinking_budget_tokens": (-1,),
    "image_data": ([],),
    "extra_params": ({},),
    "n_cmpl": (1,),
    "n_probs": _OFF,
    "reasoning_format": ("auto", "deepseek"),
    # Those of our other routes.
    **dict.fromkeys(("messages", "input", "prompt", "system", "instructions"), ("", [])),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "prompt_logprobs"), _NEVER),
    **dict.fromkeys(("reasoning", "reasoning_effort", "thinking", "enable_thinking"), _NEVER),
    **dict.fromkeys(("text", "output_config", "output_format", "chat_template_kwargs"), ({},)),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo", "add_special_tokens", "background"), _OFF),
    **dict.fromkeys(("previous_response_id", "conversation"), _NEVER),
    "response_format": ({"type": "text"},),
    "stop_sequences": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True,),
}
# A refused sampler is also off if one of its settings has such a value.
SWITCHED_OFF: dict[str, tuple[str, Container[object]]] = {
    "xtc_probability": ("xtc_threshold", _Between(least=math.nextafter(0.5, 1))),
    "dry_multiplier": ("dry_penalty_last_n", _OFF),
}
HARMLESS = (
    # Settings of something that is refused unless it is off.
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay", "truncation_side"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "grammar_triggers"),
    *("reasoning_budget_message", "background_options", "image", "mm_processor_kwargs", "media_io_kwargs"),
    # How a server schedules, caches, bills and reports.
    *("priority", "request_id", "session_id", "guided_decoding_backend", "stream_interval", "stream_options"),
    *("cache_prompt", "n_cache_reuse", "id_slot", "backend_sampling", "timings_per_token", "return_progress"),
    *("sse_ping_interval", "verbose", "reasoning_control", "cache_control", "speed", "inference_geo", "diagnostics"),
    *("billing_policy", "server_timeout_minutes", "storage_routing", "access_programs"),
    # For what never happens here: a context that shifts, a hosted tool, or a refusal by policy.
    *("n_keep", "n_discard", "max_tool_calls", "fallbacks", "fallback_credit_token"),
)
