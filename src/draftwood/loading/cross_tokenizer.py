"""Pairing a drafter's tokenizer with the target's."""

from draftwood.core.errors import DraftwoodError, brief
from draftwood.drafters.cross.translator import Translator
from draftwood.drafters.cross.vocabulary import ByteVocabulary
from draftwood.loading.checkpoints import open_tokenizer
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.turn_markers import marker_replacements
from draftwood.weights.hub import Checkpoint


def translator_for(target: Tokenizer, target_size: int, drafter: Checkpoint, drafter_size: int) -> Translator | None:
    """None if the two have the same tokenizer. The sizes are those of the models' vocabularies."""
    same_file = drafter.owns_folder and not drafter.adapter and target.has_same_file(drafter.folder)
    if same_file or target.has_same_vocabulary(own := open_tokenizer(drafter)):
        return None
    vocabularies = byte_vocabulary(target, target_size), byte_vocabulary(own, drafter_size)
    target_start, start = map(_start, (target, own), vocabularies)
    markers = {old.encode(): new.encode() for old, new in marker_replacements(target, own).items()}
    return Translator(*vocabularies, ({target_start: b""} if target_start else {}) | markers, start)


def byte_vocabulary(tokenizer: Tokenizer, size: int) -> ByteVocabulary:
    try:
        return ByteVocabulary(tokenizer.backend_tokenizer(), size)
    except ValueError as error:
        raise DraftwoodError(
            f"Cannot draft across tokenizers with that of {tokenizer.name}: {brief(error)}. "
            "Use a drafter with the model's own tokenizer, or 'lookup'."
        ) from error


def _start(tokenizer: Tokenizer, vocabulary: ByteVocabulary) -> bytes:
    """Its BOS token, if it puts one before every text."""
    return vocabulary.decode([token for token in tokenizer.encode("a", 16)[:1] if token in vocabulary.special])
