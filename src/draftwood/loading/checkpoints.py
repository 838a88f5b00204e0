"""From a model's name to its checkpoint and tokenizer, in either format."""

import os

from draftwood.models.gguf_checkpoint import GgufCheckpoint
from draftwood.text.gguf_tokenizer import gguf_tokenizer
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.tokenizer_backends import read_tokenizer
from draftwood.weights.gguf_location import fetched_gguf, local_gguf
from draftwood.weights.hub import Checkpoint


def open_checkpoint(name: str | os.PathLike[str]) -> Checkpoint:
    if paths := (local := local_gguf(name)) or fetched_gguf(name):
        return GgufCheckpoint(os.fspath(name), paths, bool(local))
    return Checkpoint(name)


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf_tokenizer(checkpoint.name, checkpoint.metadata)
    return read_tokenizer(checkpoint)
