"""Small chat templates for each dialect of tool calls, and helpers that play the model's part."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from draftwood.text.chat import Chat, prepare_chat
from draftwood.text.detokenizer import Detokenizer
from draftwood.text.tokenizer_backends import FastTokenizer
from draftwood.text.vocabulary import Vocabulary

END = 256
QUESTION = [{"role": "user", "content": "Hello"}]
_EACH = "{% for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}"
_RAW = "{{ v if v is string else v | tojson }}"
_ARGUMENTS = "{% for k, v in f.arguments.items() %}ARGUMENT{% endfor %}"
_GEMMA = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, each in v | dictsort %}{{ k }}:{{ value(each) }}{{ "," * (not loop.last) }}{% endfor %}}'
    '{% elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ "," * (not loop.last) }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(message, ending="", tools="{{ tools | tojson }}"):
    return (
        f"{{% if tools %}}{tools}{{% endif %}}"
        f"{{% for m in messages %}}@{{{{ m.role }}}}:{message}<stop>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}@assistant:{ending}{{% endif %}}"
    )


def _with_calls(call):
    return "{{ m.content }}" + _EACH.replace("CALL", call)


QWEN_MESSAGE = _with_calls("<tool_call>\n{{ f | tojson }}\n</tool_call>")
TEMPLATES = {
    "Qwen JSON": template(QWEN_MESSAGE),
    "Qwen XML": template(
        _with_calls(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _ARGUMENTS.replace("ARGUMENT", f"<parameter={{{{ k }}}}>\n{_RAW}\n</parameter>\n")
            + "</function>\n</tool_call>"
        )
    ),
    "GLM": template(
        _with_calls(
            "<tool_call>{{ f.name }}"
            + _ARGUMENTS.replace("ARGUMENT", f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{_RAW}</arg_value>")
            + "</tool_call>"
        )
    ),
    "Llama 3": template(
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% else %}{{ m.content }}{% endif %}"
    ),
    "Mistral list": template(
        "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS]"
        "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    ),
    "Mistral": template(
        _with_calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}")
        + "{{ m.tool_call_id }}{# [THINK] #}"
    ),
    "Gemma 4": _GEMMA
    + template(_with_calls("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"))
    + "{# <|channel>thought #}",
    "LFM2": template(
        "{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>["
        + _EACH.replace(
            "CALL",
            "{{ f.name }}("
            + _ARGUMENTS.replace("ARGUMENT", "{{ k }}={{ v | tojson }}{{ ', ' * (not loop.last) }}")
            + "){{ ', ' * (not loop.last) }}",
        )
        + "]<|tool_call_end|>{% endif %}"
    ),
    "Harmony": template(
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
    )
    + "{# <|channel|>analysis<|message|> #}",
}
_MARKERS = (  # noqa: SIM905
    "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> [TOOL_CALLS] [CALL_ID] "
    '[ARGS] [THINK] [/THINK] <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_call_start|> '
    "<|tool_call_end|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|python_tag|>"
).split()


def tool(name, parameters=None, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def calling(*calls, content=""):
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


class Model:
    """A tokenizer of bytes with a template. The markers are `special` tokens, or else spelled out."""

    def __init__(self, source, special=False):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(["<stop>", *_MARKERS * special])
        self.tokenizer = FastTokenizer("test", None, backend, False, END, source, {})
        self.vocabulary = Vocabulary(self.tokenizer, backend.get_vocab_size(), [END])

    def prepare(self, messages=QUESTION, **options):
        return prepare_chat(Chat(messages, **options), self.tokenizer, 9999, lambda: self.vocabulary)

    def prompt(self, messages=QUESTION, **options):
        return self.tokenizer.decode(self.prepare(messages, **options).prompt, special=True)

    def encode(self, text):
        return self.tokenizer.encode(text, 99999)

    def written(self, *calls):
        """As the template writes them."""
        return self.tokenizer.render([calling(*calls)], {}, None).removeprefix("@assistant:").removesuffix("<stop>")

    def allows(self, prepared, text):
        """As a whole answer."""
        constraint = prepared.new_constraint()
        for token in [*self.encode(text), END]:
            if (allowed := constraint.allowed()) is not None and not allowed[token]:
                return False
            constraint.advance(token)
        return True

    def read(self, prepared, answer):
        """The reasoning, content and calls of a text or of tokens, which must be alike in pieces of any size."""
        detokenizer = Detokenizer(self.tokenizer.decode, prepared.prompt, (), 0, prepared.shown)
        any(map(detokenizer.push, self.encode(answer) if isinstance(answer, str) else answer))
        detokenizer.finish()
        text, results = detokenizer.text, []
        for size in (1, 2, 7, 99999):
            parser = prepared.new_parser()
            deltas = [parser.read(text[at : at + size], False) for at in range(0, len(text), size)]
            deltas.append(parser.read("", True))
            functions = [call["function"] for delta in deltas for call in delta.tool_calls]
            calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
            results.append(("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls))
        assert all(each == results[0] for each in results)
        return results[0]
