"""Seeded damage to GGUF and safetensors files. For a long run: python tests/support/damage.py COUNT [MODEL...]"""

import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gguf
import gguf_files
import tiny
from paths import DATA

from draftwood import LLM, DraftwoodError, SamplingParams

PROMPT, PARAMS = list(range(3, 250, 8)), SamplingParams(max_tokens=8, ignore_eos=True, temperature=0)
_JSON_FIELDS = {"type": rb'"dtype":"(\w+)"', "shape": rb'"shape":\[(.*?)\]', "offset": rb'"data_offsets":\[(.*?)\]'}


def tokens(model):
    return LLM(model, method="plain", device="cpu", prefixes=0).generate([PROMPT], PARAMS)[0].token_ids


def header_fields(path):
    """The positions of the bytes that give the tensors' types, shapes and offsets."""
    places = {kind: [] for kind in _JSON_FIELDS}
    if path.suffix == ".gguf":
        for tensor in gguf.GGUFReader(path).tensors:
            start = tensor.field.offset
            for kind, part in zip((None, None, "shape", "shape", "type", "offset"), tensor.field.parts, strict=True):
                if kind:  # a flip in a number's high bytes is always absurd, so the low ones are drawn more often
                    places[kind] += [start + at for at in range(part.nbytes) for _ in range(1 if at % 8 > 1 else 8)]
                start += part.nbytes
        return places
    content = path.read_bytes()
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    for kind, pattern in _JSON_FIELDS.items():
        places[kind] = [at for found in re.finditer(pattern, header) for at in range(*found.span(1))]
    return places


def fuzz(model, count, seed=0):
    """Damages the model's file in place. Yields each case's kind, its outcome, and where the damage is."""
    path = model if model.is_file() else model / "model.safetensors"
    whole, places, expected, draw = path.read_bytes(), header_fields(path), tokens(model), random.Random(seed)
    for _ in range(count):
        kind, data = draw.choice([*places, "tail"]), bytearray(whole)
        if kind == "tail":  # as likely to be short as long
            place = len(data) - int(16 * (len(data) / 16) ** draw.random())
            data[place:] = bytes(len(data) - place)
        else:
            place = draw.choice(places[kind])
            data[place] ^= 1 << draw.randrange(8)
        path.write_bytes(data)
        try:
            outcome = "same" if tokens(model) == expected else "wrong"
        except DraftwoodError:
            outcome = "refused"
        yield kind, outcome, place - len(data) * (kind == "tail")
    path.write_bytes(whole)


def _models(folder, given):
    converted = [each for each in (DATA / "converted").glob("*.gguf") if "mtp" not in each.name]
    for path in map(Path, given or sorted(converted)):
        yield Path((shutil.copy if path.is_file() else shutil.copytree)(path, folder / path.name))
    if not given:
        wide = tiny.write_model(folder / "llama", **gguf_files.SIZES)
        yield gguf_files.write(
            folder / "quantized.gguf", wide, ["Q4_K", "Q6_K", "Q5_0", "Q8_0", "IQ4_XS", "Q4_0", "F16"]
        )
        yield wide
        yield tiny.write_model(folder / "qwen2", "qwen2", tie_word_embeddings=True)
        yield from (tiny.write_model(folder / name, **kind) for name, kind in tiny.KINDS.items())


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        models = list(_models(Path(scratch), sys.argv[2:]))
        for number, model in enumerate(models):
            for kind, outcome, place in fuzz(model, len(range(number, int(sys.argv[1]), len(models))), number):
                outcomes["GGUF" if model.is_file() else "safetensors", kind, outcome] += 1
                if outcome == "wrong":
                    print(f"Wrong tokens: {model.name}, {kind} at byte {place}")
    for key, count in sorted(outcomes.items()):
        print(*key, count)
