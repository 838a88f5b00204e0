"""Small chat templates for each dialect of tool calls, and helpers that play the model's part."""

# ruff: noqa: RUF001, E501
import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from draftwood.text.answer_parser import new_parser
from draftwood.text.chat import Chat, prepare_chat
from draftwood.text.detokenizer import Detokenizer
from draftwood.text.grammars.vocabulary import Vocabulary
from draftwood.text.tokenizer import FastTokenizer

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


def _grouped(opening, call, closing, before="{{ m.content }}", between=""):
    calls = _EACH.replace("CALL", call + f"{{{{ '{between}' * (not loop.last) }}}}")
    return template(f"{before}{{% if m.tool_calls %}}{opening}{calls}{closing}{{% endif %}}")


def _tagged(name, argument, end):
    return name + _ARGUMENTS.replace("ARGUMENT", argument.replace("VALUE", _RAW)) + end


def _invoke(prefix, attribute=""):
    argument = f'<{prefix}parameter name="{{{{ k }}}}"{attribute}>VALUE</{prefix}parameter>\n'
    return _tagged(f'\n<{prefix}invoke name="{{{{ f.name }}}}">\n', argument, f"</{prefix}invoke>")


_JSON, _OBJECT = "{{ f.arguments | tojson }}", "{{ f | tojson }}"
_DSML = _invoke("｜DSML｜", ' string="{{ (v is string) | tojson }}"')
_M3 = "]<]minimax[>["
_NESTED = (
    (
        "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}NS<{{ k }}>{{ xml(x) }}NS</{{ k }}>{% endfor %}"
        "{% elif v is sequence and v is not string %}{% for x in v %}NS<item>{{ xml(x) }}NS</item>{% endfor %}"
        "{% else %}RAW{% endif %}{% endmacro %}"
    )
    .replace("NS", _M3)
    .replace("RAW", _RAW)
)
_TYPE = (
    "{{ 'string' if v is string else 'null' if v is none else 'boolean' if v is boolean else 'number' if v is number "
    "else 'object' if v is mapping else 'array' }}"
)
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
    "DeepSeek R1": _grouped(
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{{{ f.name }}}}{{{{ '\\n' }}}}```json\n{_JSON}\n```<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "DeepSeek V3.1": _grouped(
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜>{{{{ f.name }}}}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "DeepSeek V3.2": _grouped("<｜DSML｜function_calls>", _DSML, "</｜DSML｜function_calls>", between="\\n"),
    "DeepSeek V4": _grouped("<｜DSML｜tool_calls>", _DSML, "</｜DSML｜tool_calls>"),
    "Kimi K2": _grouped(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ call.id if ':' in call.id else 'functions.' ~ f.name ~ ':7' }}"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        before="{{ m.content }}{{ m.tool_call_id }}",
    ),
    "Kimi K3": _grouped(
        "<|open|>tools<|sep|>",
        _tagged(
            '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>',
            f'<|open|>argument key="{{{{ k }}}}" type="{_TYPE}"<|sep|>VALUE<|close|>argument<|sep|>',
            "<|close|>call<|sep|>",
        ),
        "<|close|>tools<|sep|>",
    )
    + "{# <|end_of_msg|> #}",
    "MiniMax M2": _grouped("<minimax:tool_call>", _invoke(""), "</minimax:tool_call>"),
    "MiniMax M3": _NESTED
    + _grouped(
        f"{_M3}<tool_call>",
        f'{_M3}<invoke name="{{{{ f.name }}}}">{{{{ xml(f.arguments) }}}}{_M3}</invoke>',
        f"{_M3}</tool_call>",
    )
    + "{# <mm:think> #}",
    "Cohere": _grouped(
        "<|START_ACTION|>[",
        "{{ {'tool_call_id': loop.index0 | string, 'tool_name': f.name, 'parameters': f.arguments} | tojson }}",
        "]<|END_ACTION|>",
        between=", ",
    )
    + "{# <|START_THINKING|> #}",
    "Granite 3": _grouped("<|tool_call|>[", _OBJECT, "]", between=", "),
    "Nemotron": _grouped("<TOOLCALL>[", _OBJECT, "]</TOOLCALL>", between=", "),
    "Apriel": _grouped("<tool_calls>[", _OBJECT, "]</tool_calls>", between=", "),
    "MiniMax M1": _grouped("<tool_calls>", _OBJECT, "</tool_calls>", between="\\n"),
    "Apertus": _grouped("<|tools_prefix|>[", "{{ {f.name: f.arguments} | tojson }}", "]<|tools_suffix|>", between=", "),
    "Seed": template(
        _with_calls(
            _tagged(
                "<seed:tool_call>\n<function={{ f.name }}>\n",
                "<parameter={{ k }}>VALUE</parameter>\n",
                "</function>\n</seed:tool_call>",
            )
        )
    ),
    "GigaChat": template(_with_calls(f"<|function_call|>{_OBJECT}")),
    "Functionary": template(_with_calls(f"<function={{{{ f.name }}}}>{_JSON}</function>")),
    "MiniCPM": template(
        _with_calls(_tagged('<function name="{{ f.name }}">', '<param name="{{ k }}">VALUE</param>', "</function>"))
    ),
    "Hunyuan": _grouped(
        "<tool_calls:opensource>",
        _tagged(
            "<tool_call:opensource>{{ f.name }}<tool_sep:opensource>",
            "<arg_key:opensource>{{ k }}</arg_key:opensource><arg_value:opensource>VALUE</arg_value:opensource>",
            "</tool_call:opensource>",
        ),
        "</tool_calls:opensource>",
    ),
    "K2 Horizon": _grouped(
        "<ifm|tool_calls>",
        _tagged(
            "<ifm|tool_call>{{ f.name }}\n",
            "<ifm|arg_key>{{ k }}</ifm|arg_key><ifm|arg_value>VALUE</ifm|arg_value>",
            "</ifm|tool_call>",
        ),
        "</ifm|tool_calls>",
    ),
    "Muse": _grouped(
        " to={{ m.tool_calls[0].function.name }}<|message|><atem:function_calls>",
        _invoke("atem:"),
        "</atem:function_calls>",
        before="{% if m.content %} to=user<|message|>{{ m.content }}{% endif %}",
    ),
    "Inkling": _grouped(
        "",
        "{{ f.name }}<|content_invoke_tool_json|>{{ {'name': f.name, 'args': f.arguments} | tojson }}<|end_message|>",
        "",
        before="{% if m.content %}<|content_text|>{{ m.content }}<|end_message|>{% endif %}",
        between="<|message_model|>",
    )
    + "{# <|content_thinking|> #}",
    "Solar": _grouped(
        "<|tool_calls|>",
        f"<|tool_call:begin|>{{{{ call.id }}}}<|tool_call:name|>{{{{ f.name }}}}<|tool_call:args|>{_JSON}<|tool_call:end|>",
        "<|calls|>",
        before="{% if m.content %}<|content|>{{ m.content }}<|end|>{% endif %}",
    )
    + "{# <|begin|>assistant<|think|> #}",
}
# What an answer in words starts with, where that is a message with a header.
HEADERS = {
    "Harmony": "<|channel|>final<|message|>",
    "Muse": " to=user<|message|>",
    "Inkling": "<|content_text|>",
    "Solar": "<|content|>",
}
_MARKERS = (  # noqa: SIM905
    "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> [TOOL_CALLS] [CALL_ID] "
    '[ARGS] [THINK] [/THINK] <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_call_start|> '
    "<|tool_call_end|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|python_tag|> "
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜> ｜DSML｜ "
    "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_calls_section_end|> <|open|> "
    "<|close|> <|sep|> <minimax:tool_call> </minimax:tool_call> ]<]minimax[>[ <|START_ACTION|> <|END_ACTION|> "
    "<|START_THINKING|> <|END_THINKING|> <|START_RESPONSE|> <|END_RESPONSE|> <|tool_call|> <|content_text|> <|eom|> "
    "<|content_thinking|> <|content_invoke_tool_json|> <|end_message|> <|message_model|> <|tool_calls|> <|content|>"
).split()


def tool(name, parameters=None, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def calling(*calls, content=""):
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


@cache  # so that each template is probed once
def _tokenizer_and_vocabulary(source, special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<stop>", *_MARKERS * special])
    tokenizer = FastTokenizer("test", None, backend, False, END, source, {})
    return tokenizer, Vocabulary(tokenizer, backend.get_vocab_size(), [END])


class Model:
    """A tokenizer of bytes with a template. The markers are `special` tokens, or else spelled out."""

    def __init__(self, source, special=False):
        self.tokenizer, self.vocabulary = _tokenizer_and_vocabulary(source, special)

    def prepare(self, messages=QUESTION, **options):
        return prepare_chat(Chat(messages, **options), self.tokenizer, 10**6, lambda: self.vocabulary)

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

    def read(self, prepared, answer, cut_off=False):
        """The reasoning, content and whole calls of a text or of tokens.

        They must be alike in pieces of any size, and whether or not the calls are streamed.
        """
        shown = prepared.form.special_tokens if prepared.form else ()
        detokenizer = Detokenizer(self.tokenizer.decode, prepared.prompt, (), 0, shown)
        any(map(detokenizer.push, self.encode(answer) if isinstance(answer, str) else answer))
        detokenizer.finish()
        text, results = detokenizer.text, []
        for size in (1, 2, 7, 99999):
            parser = new_parser(prepared.form, eager=size == 2)
            deltas = [parser.read(text[at : at + size], False) for at in range(0, len(text), size)]
            deltas.append(parser.read("", True, cut_off))
            parts = [part for delta in deltas for part in delta.parts]
            sent = {call: "".join(part.text for part in parts if part.call is call) for call in parser.calls}
            calls = [(call.name, json.loads(arguments)) for call, arguments in sent.items() if call.whole]
            results.append(("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls))
        assert all(each == results[0] for each in results), results
        return results[0]
