"""A real checkpoint whose answers are known. Its next token depends only on the last one, and its tokens are phrases.

The chat template ends the prompt with a character that picks the script.
"""

from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

TEMPLATE = (
    "{% if tools %}<|start|>system\n<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>"
    'Write <tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call><|end|>{% endif %}'
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant"
    "{% if enable_thinking is defined and not enable_thinking %}!"
    "{% elif tools and messages[-1].role != 'tool' %}?{% else %}\n\n{% endif %}{% endif %}"
)
THOUGHT, ANSWER = "Let me think.", "It is sunny in Oslo."
TOOL_THOUGHT, BEFORE_CALLS, CITIES = "A tool knows.", "I will look.", ("Oslo", "Zürich")
_CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
_SCRIPTS = [
    ["\n", "<think>\nLet", " me", " think.\n</think>\n\n", "It is", " sunny", " in", " Oslo.", "<|end|>"],
    ["!", "It is"],
    ["?", "<think>\nA tool", " knows.\n</think>\n\n", "I will", " look.\n", *map(_CALL.format, CITIES), "<|end|>"],
    ["s", " sunny"],  # continues "It is", which a prompt spells in single bytes
    ["#", "<|pad|>", "It is"],
    ["~", "~"],  # never ends
]


@torch.no_grad()
def write(folder, context=2**15, template=TEMPLATE, scripts=_SCRIPTS, more_specials=()):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    specials = ["<|pad|>", "<|start|>", "<|end|>", *more_specials]
    scripts = [[each if each in specials else byte_level.pre_tokenize_str(each)[0][0] for each in s] for s in scripts]
    phrases = [each for script in scripts for each in script if each not in specials]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(sorted(byte_level.alphabet()) + phrases))}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, eos_token="<|end|>").save_pretrained(
        folder
    )

    ids = tokenizer.get_vocab()
    width = -(-len(ids) // 32) * 32
    sizes = {
        "hidden_size": width,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 16,
    }
    config = LlamaConfig(
        vocab_size=len(ids), max_position_embeddings=context, bos_token_id=None, eos_token_id=ids["<|end|>"], **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    for matrix in (each for each in model.parameters() if each.ndim == 2):
        matrix.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(ids), width))
    # Off the script, it ends whatever is open as soon as a grammar lets it.
    for rank, closer in enumerate(["<|end|>", '"', "}", "]"]):
        model.lm_head.weight[ids[closer]] = 0.5 - 0.1 * rank
    for script in scripts:
        for token, following in pairwise(script):
            model.lm_head.weight[ids[following], ids[token]] = 1
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
