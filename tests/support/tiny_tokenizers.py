"""Small tokenizers of the kinds that real models have, and seeded text that is hard on them."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

KINDS = ("single digits", "digit groups", "metaspace", "prepended space", "unigram")
SIZE = 640  # enough for the models of all of them
ADDED = ("<think>", "</think>")  # ordinary text to the kinds that lack them
_WORDS = (  # noqa: SIM905
    "the a of and model token tokens tokenizer draft drafting tree trees pass verify verified international "
    "internal interest it's don't größer Straße naïve 你好 世界 模型 مرحبا العالم привет 😀 👍🏽 𝔘"  # noqa: RUF001
).split()
_JOINS = [" "] * 12 + ["", "  ", "    ", "\n", "\n\n", "\n    ", ", ", ". ", ".\n", "):\n", " (", "\t", "-"]
_GROUPED = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEMPLATES = {
    True: "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}<|start|>assistant\n\n",
    False: "<s>{% for m in messages %}[{{ m.role | upper }}]{{ m.content }}</s>{% endfor %}[ASSISTANT]",
}


def random_text(seed, words, extra=()):
    draw = random.Random(seed)
    numbers = (str(draw.choice([7, 42, 100, 2024, 1234567]) + draw.randrange(3)) for _ in range(words))
    parts = (draw.choice([number, *draw.choices([*_WORDS, *extra], k=6)]) for number in numbers)
    return "".join(part + draw.choice(_JOINS) for part in parts)


def _pre_tokenizer(kind):
    if "digit" not in kind:
        return pre_tokenizers.Metaspace(prepend_scheme="first")
    grouped = kind == "digit groups"
    first = pre_tokenizers.Split(Regex(_GROUPED), "isolated") if grouped else pre_tokenizers.Digits(True)
    return pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not grouped)])


def _with_byte_fallback(trained, kind):
    settings, space = json.loads(trained.to_str())["model"], "\u2581"
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *settings["vocab"]]
    if kind == "unigram":
        model = models.Unigram([(piece, -5 - index / 1000) for index, piece in enumerate(pieces)], 0, True)
    else:
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        model = models.BPE(vocabulary, list(map(tuple, settings["merges"])), unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    if kind == "prepended space":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    else:
        tokenizer.pre_tokenizer = trained.pre_tokenizer
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@cache
def tokenizer(kind):
    index, byte_level = KINDS.index(kind), "digit" in kind
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = _pre_tokenizer(kind), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()} if byte_level else {"limit_alphabet": 45}
    size = (330, 480, 130, 170, 110)[index]  # the smaller ones leave characters and long words in pieces
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    made.train_from_iterator([random_text(index, 600)], trainer)
    made = made if byte_level else _with_byte_fallback(made, kind)
    made.add_special_tokens(["<|start|>", "<|end|>"] if byte_level else ["<s>", "</s>"])
    made.add_tokens([AddedToken(each, normalized=False) for each in ADDED if index % 2])
    return made


def write(folder, kind):
    byte_level = "digit" in kind
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(kind),
        chat_template=_TEMPLATES[byte_level],
        eos_token="<|end|>" if byte_level else "</s>",
    ).save_pretrained(folder)
    return folder
