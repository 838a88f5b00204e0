"""A LoRA adapter's files, as PEFT saves them."""

import math
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.params import checked_number
from draftwood.weights.formats import StoredTensor
from draftwood.weights.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository, read_json
from draftwood.weights.source import EMBEDDING, HEAD, Shapes, WeightSource, open_tensor_file

PEFT_PREFIX = "base_model.model."
# The tensors of a multimodal model's networks for images and sound.
NON_TEXT = re.compile(
    r"(^|\.)(visual|(vision|audio|image|video)_(tower|model|encoder|projector|projection|tokenizer|embed\w*)"
    r"|embed_(vision|audio|tokens_extend)|(multi_modal|mm)_projector|image_newline|vqmodel|depth_decoder)(\.|$)"
)
_ORIGINAL = ".original_module."
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|B\.bias|embedding_[AB])")
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on parameters",
}
_FOLLOWED_KEYS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "ensure_weight_tying")
_HARMLESS_KEYS = re.compile(
    r"peft_(type|version)|task_type|base_model_name_or_path|revision|auto_mapping"
    # They choose what is trained, which the tensors show.
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|modules_to_save|(lora_)?bias|fan_in_fan_out"
    # They concern only training, or only a variant or an initialization that another key turns on.
    r"|inference_mode|init_lora_weights|lora_dropout|lora_dtype|lorap_\w+|merge_weights|megatron_\w+|qalora_group_size"
    r"|(runtime|loftq|eva|corda|astra|lora_ga|velora)_config"
)
# Other initializations, such as PiSSA, change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class LoraFactors(NamedTuple):
    """A module's output gains `up(down(x)) + bias`. The adapter's scale is part of the last two."""

    down: StoredTensor  # [rank, inputs]; for an embedding, [tokens, rank]
    up: StoredTensor  # [outputs, rank]
    bias: StoredTensor | None


class LoraAdapter:
    def __init__(self, files: Repository) -> None:
        self.files: Repository | None = files  # None for an adapter that is a single file
        self.name = files.name
        if not files.has_any([ADAPTER_CONFIG]):
            raise DraftwoodError(f"{self.name} has no {ADAPTER_CONFIG}. Give a LoRA adapter as PEFT saves it.")
        self.config = read_json(files.folder / ADAPTER_CONFIG)

    @property
    def base_name(self) -> str:
        if not isinstance(name := self.config.get("base_model_name_or_path"), str) or not name:
            raise DraftwoodError(f"{self.name} names no base model. Give the base as the model, and this as its lora.")
        return name

    @cached_property
    def path(self) -> Path | None:
        """The file with its weights, if it has one."""
        files = self.files
        assert files is not None
        return next((files.folder / name for name in ADAPTER_WEIGHTS if files.has_any([name], [name])), None)

    @cached_property
    def weights(self) -> WeightSource:
        if self.path is None:
            raise DraftwoodError(f"{self.name} has no {ADAPTER_WEIGHTS[0]}. Give the whole adapter.")
        weights = WeightSource(self.name, [self.path], ADAPTER_CONFIG, open_tensor_file)
        weights.rename(lambda name: name.removeprefix(PEFT_PREFIX))
        return weights

    @property
    def vocab_size(self) -> int | None:
        """Set if it has an embedding of its own, which may have more tokens than the base's."""
        table = EMBEDDING.removeprefix("model")  # a multimodal model has it further down
        tables = (shape for name, shape in self.weights.shapes.items() if _base_name(name).endswith(table))
        return next((shape[0] for shape in tables if shape), None)

    def require_known_settings(self, followed: Collection[str], initializations: tuple[str, ...] = ()) -> None:
        """`initializations` are allowed beside those that leave the base alone."""
        if (start := self.config.get("init_lora_weights", True)) not in (*_PLAIN_INITIALIZATIONS, *initializations):
            raise self._unsupported(f"the initialization {start!r}, which changes its base")
        for key, value in self.config.items():
            if value and key not in followed and not _HARMLESS_KEYS.fullmatch(key):
                raise self._unsupported(f"{_VARIANTS[key]} ({key})" if key in _VARIANTS else f"the setting {key}")

    def require_supported(self, base: Shapes, unadaptable: tuple[str, ...] = ()) -> None:
        if (kind := self.config.get("peft_type", "LORA")) != "LORA":
            raise self._unsupported(f"the method {kind}")
        self.require_known_settings(_FOLLOWED_KEYS)
        stored = list(map(self.weights.stored_name, self.weights.shapes))
        for module in self.config.get("modules_to_save") or ():
            if any(f"{module}." in name for name in base) and not any(f"{module}." in name for name in stored):
                raise self.mismatch(f"its modules_to_save has {module!r}, whose tensors are missing")
        for name in self.weights.shapes:
            found = _FACTOR.fullmatch(name)
            wanted = f"{found[1]}.weight" if found else _base_name(name)
            if fixed := ["experts"] if ".experts." in name else [each for each in unadaptable if f"{each}." in name]:
                raise DraftwoodError(
                    f"The adapter {self.name} changes the modules {fixed[0]!r}, which is unsupported on this base. "
                    "Merge it into the model's Hugging Face checkpoint with PEFT's `merge_and_unload`."
                )
            is_misplaced = found and (".lora_embedding_" in name) != (wanted == EMBEDDING)
            if is_misplaced or (wanted != HEAD and (wanted not in base or (found and len(base[wanted]) != 2))):
                raise self.mismatch(f"the base has no place for its tensor {name}")
        if not self.weights.shapes:
            raise self.mismatch("it has no tensors for the language model")

    def replace_in(self, base: WeightSource) -> None:
        """Put the whole tensors that it saved, such as those of `modules_to_save`, in place of the base's."""
        whole = [name for name in self.weights.shapes if not _FACTOR.fullmatch(name)]
        for name in filter(lambda name: _ORIGINAL in name, whole):  # saved if the embedding was resized
            base.take(_base_name(name), self.weights, name)
        saved = {_base_name(name): name for name in whole if _ORIGINAL not in name}
        # PEFT trains a copy of a saved module, so a head that was tied to the embedding keeps the original.
        copied = any(EMBEDDING.endswith(f"{module}.weight") for module in self.config.get("modules_to_save") or ())
        if EMBEDDING in saved and HEAD not in base.shapes and copied and not self.config.get("ensure_weight_tying"):
            base.take(HEAD, base, EMBEDDING)
        for name, stored in saved.items():
            base.take(name, self.weights, stored)
        if HEAD in base.shapes and (head := base.shapes[HEAD]) != (table := base.shapes.get(EMBEDDING, head)):
            raise self.mismatch(f"with it the LM head has shape {list(head)}, and the embedding {list(table)}")

    def factors(self, module: str, shape: tuple[int, ...], embedding: bool = False) -> LoraFactors | None:
        """For a module whose weight has this shape. None if the adapter leaves it alone."""
        names = [f"{module}.lora_embedding_{part}" if embedding else f"{module}.lora_{part}.weight" for part in "AB"]
        bias = f"{module}.lora_B.bias"
        if not (present := [name for name in (*names, bias) if name in self.weights.shapes]):
            return None
        # Its settings name the module as its files do.
        saved = self.weights.stored_name(present[0])
        saved = saved.removeprefix(PEFT_PREFIX).rpartition(".lora_")[0]
        rank = int(self._setting(saved, "r", "rank_pattern", int, 1))
        outputs, inputs = shape[::-1] if embedding else shape
        expected: dict[str, tuple[int, ...]] = dict(zip(names, [(rank, inputs), (outputs, rank)], strict=True))
        if bias in present:
            expected[bias] = (outputs,)
        for name, wanted in expected.items():
            if (found := self.weights.shapes.get(name)) != wanted:
                raise self.mismatch(
                    f"its tensor {name} " + (f"has shape {list(found)}, not {list(wanted)}" if found else "is missing")
                )
        alpha = self._setting(saved, "lora_alpha", "alpha_pattern", float, -1e9)
        scale = np.float32(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))
        down, *scaled = map(self.weights.read_weight, expected)
        up, *biases = (StoredTensor.of(scale * each.numpy().astype(np.float32)) for each in scaled)
        return LoraFactors(StoredTensor.of(down.numpy().T) if embedding else down, up, next(iter(biases), None))

    def _setting(self, module: str, key: str, patterns_key: str, kind: Any, least: float) -> float:
        """The value for the first pattern that matches the end of the module's name, or else the adapter's default."""
        patterns: Mapping[str, Any] = self.config.get(patterns_key) or {}
        try:
            values = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(checked_number(key, next(values, self.config.get(key, 8)), kind, least, 10**9))
        except (re.error, AttributeError, DraftwoodError) as error:
            raise DraftwoodError(f"Cannot use {key} and {patterns_key} of {self.name}: {brief(error)}.") from error

    def _unsupported(self, what: str) -> DraftwoodError:
        return DraftwoodError(
            f"The adapter {self.name} uses {what}, which is unsupported on this base. "
            "Merge it into its base with PEFT's `merge_and_unload`."
        )

    def mismatch(self, cause: str) -> DraftwoodError:
        return DraftwoodError(f"The adapter {self.name} does not fit: {cause}. Check that it was made for this model.")


def _base_name(name: str) -> str:
    return re.sub(r"\.(base_layer|modules_to_save|original_module)\.", ".", name)
