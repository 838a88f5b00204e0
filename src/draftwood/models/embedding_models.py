"""Telling an embedding model or a classifier, which writes no text, from a language model with missing tensors."""

import re
from collections.abc import Container

from draftwood.core.errors import DraftwoodError
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.source import EMBEDDING, HEAD

_ENCODER = re.compile(r"(?i:.*(bert|mpnet|encoder).*)Model|.*For(MaskedLM|\w+Classification)")


def embedding_model_error(name: str) -> DraftwoodError:
    return DraftwoodError(
        f"{name} is an embedding model or a classifier: it turns text into vectors or scores, and writes none. "
        "Give a model that generates text, such as an Instruct model."
    )


def refuse_embedding_model(checkpoint: Checkpoint) -> None:
    """As far as its small files tell, so that no weights are downloaded."""
    modules = checkpoint.folder / "modules.json"  # sentence-transformers' list of layers
    pools = checkpoint.owns_folder and modules.is_file() and b"Pooling" in modules.read_bytes()
    classes = checkpoint.config.get("architectures")
    is_encoder = isinstance(classes, list) and classes and all(_ENCODER.fullmatch(str(each)) for each in classes)
    if is_encoder or (pools and "ForCausalLM" not in str(classes)):
        raise embedding_model_error(checkpoint.name)


def is_bare_backbone(tensors: Container[str]) -> bool:
    """Whether these are a decoder's tensors as `AutoModel` saves them, for embeddings."""
    return EMBEDDING.removeprefix("model.") in tensors and HEAD not in tensors
