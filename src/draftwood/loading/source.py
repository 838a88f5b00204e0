"""A model's config, tokenizer and sampling defaults. They open quickly, so bad input is refused before weights load."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from draftwood.backends import choose_backend
from draftwood.backends.base import Backend, ModelSizes
from draftwood.cache.specs import state_spec
from draftwood.core.errors import DoesNotFit, DraftwoodError, PromptTooLong, warn
from draftwood.drafters.self_draft import SELF
from draftwood.loading.checkpoints import open_checkpoint, open_tokenizer
from draftwood.loading.generation_config import generation_defaults
from draftwood.loading.ollama import OllamaCheckpoint
from draftwood.loading.options import LoadOptions, Location
from draftwood.loading.tensor_parallel import load_parallel
from draftwood.models.config import reading_config
from draftwood.models.draft.assistant import is_assistant
from draftwood.models.draft.config import is_draft_network
from draftwood.models.gguf_checkpoint import GgufCheckpoint
from draftwood.models.language_model import LanguageModel
from draftwood.models.registry import FAMILIES, load_model, model_config, text_config
from draftwood.text.conversation.render import encode_conversation
from draftwood.text.prompt_files import FilePrompt
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.templates.given import read_template
from draftwood.text.tokenizer import Tokenizer, TransformersTokenizer
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import FLOAT_FORMATS, INT4, WeightFormat

if TYPE_CHECKING:
    from torch.nn import Module


class ModelSource:
    def __init__(
        self,
        model: "Location | Module",
        tokenizer: Any = None,
        lora: Location | None = None,
        revision: str | None = None,
        chat_template: Location | None = None,
    ) -> None:
        """A model that is already loaded comes with its tokenizer."""
        template = None if chat_template is None else read_template(chat_template)
        self.checkpoint: Checkpoint | None = None
        self._module: Any = None  # a model that the caller has loaded
        self.tokenizer: Tokenizer
        if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
            if lora is not None:
                raise DraftwoodError("A loaded model takes no lora. Load the adapter with PEFT, and give that model.")
            if revision is not None:
                raise DraftwoodError("A loaded model takes no revision. Leave it out.")
            self._adopt(model, tokenizer)
        else:
            self._location = cast(Location, model), lora, revision
            self._open(open_checkpoint(*self._location), tokenizer)
        self.tokenizer.given_template = template or self.tokenizer.given_template

    def _open(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.name
        if is_draft_network(checkpoint.config) or is_assistant(checkpoint.config):
            raise DraftwoodError(
                f"{self.name} is a drafter. Give the model that it was made for, and this as the drafter."
            )
        self.config = model_config(checkpoint)
        text_model = text_config(checkpoint.config)
        self.model_type = text_model["model_type"]
        self.tokenizer = (
            open_tokenizer(checkpoint) if tokenizer is None else TransformersTokenizer(tokenizer, self.name)
        )
        settings, where = checkpoint.generation_config()
        ends = [text_model.get("eos_token_id"), self.tokenizer.end_tokens or self.tokenizer.end_token]
        self.defaults, self.end_tokens = generation_defaults(settings, ends, where, self.config.vocab_size)
        if isinstance(checkpoint, OllamaCheckpoint):
            self.defaults, self.end_tokens = checkpoint.with_parameters(self.defaults, self.end_tokens)

    def _adopt(self, model: Any, tokenizer: Any) -> None:
        if not hasattr(model, "generation_config") or tokenizer is None:
            raise DraftwoodError(
                "A loaded model must be a causal language model of transformers, and needs its tokenizer: "
                "LLM(model, tokenizer=tokenizer)."
            )
        from draftwood.models.hf.config import wrapped_config

        self._module = model
        self.name = model.config.name_or_path or type(model).__name__
        with reading_config(self.name):
            self.config, self.model_type = wrapped_config(model.config), model.config.model_type
        self.tokenizer = TransformersTokenizer(tokenizer, self.name)
        ends = [getattr(model.config, "eos_token_id", None), self.tokenizer.end_token]
        settings = model.generation_config.to_diff_dict()
        where = f"the generation config of {self.name}"
        self.defaults, self.end_tokens = generation_defaults(settings, ends, where, self.config.vocab_size)

    @property
    def adapter(self) -> str | None:
        """The name of its LoRA adapter."""
        return self.checkpoint.adapter.name if self.checkpoint and self.checkpoint.adapter else None

    @property
    def files(self) -> Checkpoint:
        """For commands, whose models always come from files."""
        assert self.checkpoint is not None
        return self.checkpoint

    def load(self, options: LoadOptions) -> LanguageModel:
        if options.tensor_parallel_size > 1:
            return self._load_parallel(options)
        try:
            return self._load(options)
        except DoesNotFit as error:
            if options.device != "auto" or error.device == "cpu":
                raise
            warn(f"Running on the CPU, which is slower. {error}")
        return self._load(replace(options, device="cpu"))

    def _load(self, options: LoadOptions) -> LanguageModel:
        device, dtype, quantized = options.device, options.dtype, options.quantized
        backend = None
        if not self.config.wrapped:
            backend = self._family_backend(device, dtype)
        elif self.checkpoint:
            from draftwood.models.hf.loading import packing_backend

            backend = packing_backend(self.checkpoint, device, dtype)
        if quantized:
            self._require_quantizable(f"quantize={quantized.name!r}", quantized, backend)
        if options.drafter == SELF:
            self._require_quantizable(f"The drafter {SELF!r}", INT4, backend)
            if self.config.wrapped:
                raise DraftwoodError(
                    f"The drafter {SELF!r} needs a model of one of the types {', '.join(FAMILIES)}. Use another."
                )
            if quantized == INT4:
                raise DraftwoodError(f"With quantize='int4', the drafter {SELF!r} is the model again. Leave one out.")
        if (kv_dtype := options.kv_dtype) == "auto":
            kv_dtype = "float16" if quantized == INT4 or isinstance(self.checkpoint, GgufCheckpoint) else "float32"
        elif not backend or kv_dtype not in backend.kv_dtypes:
            raise DraftwoodError(
                f"kv_dtype={kv_dtype!r} needs the native CPU back end, and so the device 'cpu' and a model's files. "
                "Leave it out."
            )
        if self.checkpoint:
            if not (backend and backend.is_native):  # which computes in float32
                self._require_range(dtype)
            model = load_model(self.checkpoint, self.config, device, dtype, quantized, backend, kv_dtype)
            model.check_kernels()
            return model
        if (device, dtype) != ("auto", "auto"):
            raise DraftwoodError(
                "A loaded model runs where and as it is. Leave out device and dtype, and use its `to`."
            )
        from draftwood.models.hf.wrap import wrap

        return wrap(self._module, self.name, self.config)

    def _family_backend(self, device: str, dtype: str) -> Backend:
        config = self.config
        backend = choose_backend(device, dtype, config.default_dtype)
        backend = backend if config.has_static_shapes else backend.for_dynamic_shapes()
        width, specs = max(layer.width for layer in config.layers), config.cache_specs
        backend.make_room_for(ModelSizes(config.vocab_size, width, backend.page_bytes(specs), state_spec(specs)))
        return backend

    def _load_parallel(self, options: LoadOptions) -> LanguageModel:
        if self.config.wrapped or not self.checkpoint:
            raise DraftwoodError(
                f"{self.name} runs through transformers, and tensor parallelism needs the files of a model of one of "
                f"the types {', '.join(FAMILIES)}. Leave out tensor_parallel_size."
            )
        self._require_range(options.dtype)
        return load_parallel(*self._location, self.checkpoint, self.config, options)

    def _require_range(self, dtype: str) -> None:
        if dtype == "float16" and self.config.overflows_float16:
            raise DraftwoodError(f"The activations of {self.name} overflow float16. Use the dtype 'bfloat16'.")

    def _require_quantizable(self, option: str, format: WeightFormat, backend: Backend | None) -> None:
        if not backend or format not in backend.quantized_formats:
            raise DraftwoodError(
                f"{option} needs the native CPU back end or the GPU's Triton kernels, and a model's files. Leave it "
                "out. On a GPU, it does not work with float32 or a model that runs through transformers. "
                "On the CPU, such a model must not be quantized already, nor have an adapter but LoRA."
            )
        if stored := sorted(set(self.files.encodings.values()) - FLOAT_FORMATS.keys()):
            raise DraftwoodError(
                f"{option} needs a model in 16 or 32 bits, and {self.name} is quantized already ({', '.join(stored)}). "
                "Leave it out."
            )

    def prompt(
        self, messages: Conversation, raw: bool, template_options: Mapping[str, Any], now: datetime | None = None
    ) -> list[int]:
        """Checked ids, through the chat template or, if `raw`, of the messages' text alone."""
        if raw and template_options.get("enable_thinking") is not None:
            raise DraftwoodError("Thinking is switched in the chat template, which --raw leaves out. Give only one.")
        if raw:
            tokens = self.tokenizer.encode("\n".join(message["content"] for message in messages), self.config.context)
        else:
            tokens = encode_conversation(self.tokenizer, messages, self.config.context, template_options, now)
        self.check_prompt(tokens)
        return tokens

    def file_prompt(
        self, prompt: FilePrompt, raw: bool, template_options: Mapping[str, Any], now: datetime | None = None
    ) -> list[int]:
        """`prompt`, with the place in the file added to any error."""
        try:
            return self.prompt(prompt.messages, raw, template_options, now)
        except DraftwoodError as error:
            raise DraftwoodError(f"{prompt.where}: {error}") from error

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise DraftwoodError("The prompt is empty. Give some text.")
        if len(prompt) >= self.config.context:
            raise PromptTooLong(
                f"The prompt has {len(prompt)} tokens, and the model's context of {self.config.context} "
                "must hold the answer too. Shorten it.",
                len(prompt),
            )
        self.check_tokens("The prompt", prompt)

    def check_tokens(self, where: str, tokens: Collection[int]) -> None:
        for token in (max(tokens), min(tokens)) if tokens else ():
            if not 0 <= token < self.config.vocab_size:
                raise DraftwoodError(
                    f"{where} has the token id {token}. Use ids from 0 to {self.config.vocab_size - 1}."
                )
