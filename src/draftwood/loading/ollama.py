"""An Ollama model: a GGUF file, with the system prompt, parameters and adapter of its Modelfile."""

import json
from dataclasses import replace
from typing import Any

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.params import SamplingParams
from draftwood.models.gguf_adapter import GgufAdapter
from draftwood.models.gguf_checkpoint import GgufCheckpoint
from draftwood.text.templates.given import family_template
from draftwood.text.tokenizer import Tokenizer
from draftwood.weights.stores import ollama_model

_PARAMETERS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "seed")}
_PARAMETERS |= {"frequency_penalty": "frequency_penalty", "repeat_penalty": "repetition_penalty"}
_PARAMETERS |= {"repeat_last_n": "repeat_last_n", "num_predict": "max_tokens"}
_UNLIMITED = ("seed", "repeat_last_n", "num_predict")  # for these, a negative number means that it is not set
_PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")
_PENALTY_WINDOW = 64  # Ollama's default
_OFF = {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "penalize_newline": True}
# They size Ollama's own runner, or belong to a sampler that is off.
_IRRELEVANT = ("num_", "main_gpu", "low_vram", "use_m", "numa", "f16_kv", "rope_frequency", "mirostat_")
_CONTROL = 3  # a token's type


class OllamaCheckpoint(GgufCheckpoint):
    def __init__(self, name: str) -> None:
        self._model = ollama_model(name)
        layers = self._model.layers
        if missing := [path for kind in ("model", "adapter") for path in layers.get(kind, ()) if not path.is_file()]:
            raise DraftwoodError(f"{missing[0]} is missing, and is a part of {name}. Pull it again.")
        super().__init__(name, layers["model"], local=True)
        if len(adapters := layers.get("adapter", [])) > 1:
            raise DraftwoodError(f"{name} has {len(adapters)} adapters, and two cannot be combined.")
        self.adapter = GgufAdapter(f"the adapter of {name}", adapters[0], self) if adapters else None
        if "messages" in layers:
            warn(f"The example messages in the Modelfile of {name} are not used. Put them in the conversation.")

    def configure(self, tokenizer: Tokenizer) -> None:
        """Its own template is in Go, so it only tells which family's to take if the file has none."""
        tokenizer.system_prompt = self._model.text("system")
        if not tokenizer.chat_template:
            tokenizer.given_template = family_template(self._model.text("template"))

    def with_parameters(self, defaults: SamplingParams, ends: frozenset[int]) -> tuple[SamplingParams, frozenset[int]]:
        """The file's defaults and end tokens, under the Modelfile's parameters."""
        try:
            given: dict[str, Any] = dict(json.loads(self._model.text("params") or "{}") or {})
            stops = given.pop("stop", None) or []
            stops = [stops] if isinstance(stops, str) else list(stops)
            if given.get("repeat_last_n") == 0:  # that turns the penalties off
                given = {key: value for key, value in given.items() if key not in (*_PENALTIES, "repeat_last_n")}
            if given.keys() & _PENALTIES:
                given.setdefault("repeat_last_n", _PENALTY_WINDOW)
            known = [key for key in given if key in _PARAMETERS and not (key in _UNLIMITED and given[key] < 0)]
            # A special token is not in the text, so a stop string that is one becomes an end token.
            special = self._special_tokens()
            texts = [each for each in stops if each not in special]
            defaults = replace(defaults, **{_PARAMETERS[key]: given[key] for key in known}, stop=texts or None)
        except (ValueError, TypeError, RecursionError) as error:
            raise DraftwoodError(f"Cannot use the parameters of {self.name}: {brief(error)}.") from error
        others = (key for key in given if key not in _PARAMETERS and not key.startswith(_IRRELEVANT))
        if unfollowed := [key for key in others if given[key] != _OFF.get(key)]:
            warn(f"Draftwood does not follow these parameters of {self.name}: {', '.join(unfollowed)}.")
        return defaults, ends | {special[each] for each in stops if each in special}

    def _special_tokens(self) -> dict[str, int]:
        tokens, types = (self.metadata.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
        return {text: token for token, (text, type) in enumerate(zip(tokens, types, strict=False)) if type == _CONTROL}
