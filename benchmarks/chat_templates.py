"""How many real chat templates work: python benchmarks/chat_templates.py FOLDER

FOLDER holds .jinja files, such as llama.cpp's models/templates. No model runs. What a model would write is taken from
the template's own rendering of the assistant's turn, and is read back as a stream, a few characters at a time.
"""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from draftwood import DraftwoodError
from draftwood.text.answer_parser import StreamParser
from draftwood.text.chat import Chat, PreparedInput, prepare_chat
from draftwood.text.grammars.vocabulary import Vocabulary
from draftwood.text.tokenizer import FastTokenizer

THOUGHT, ANSWER = "I weigh it up.", "It is sunny."
ARGUMENTS = {"count": 2, "lines": ["a", "b"], "text": 'print("é")\n  x < 1'}
PROPERTIES = {
    "count": {"type": "integer"},
    "lines": {"type": "array", "items": {"type": "string"}},
    "text": {"type": "string"},
}
TOOL = {"name": "write_file", "parameters": {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "write_file", "arguments": ARGUMENTS}}
USER = {"role": "user", "content": "How is the weather?"}
# What ends a turn. A model's end token is one of these, and no parser sees it.
END = re.compile(
    r"</s>|<\|(im_end|eot_id|eom_id|eot|call|return|end_of_text|END_OF_TURN_TOKEN|ifm\|im_end|assistant_end|calls"
    r"|message_sep|end_of_msg|content_model_end_sampling|role_end|tool_response)\|?>|<turn\|>|<seed:eos>|<SPECIAL_12>"
    r"|\[e~\[|<end_of_sentence>|<.end.of.(sentence|text).>|<.hy_eos|</assistant>|<sep>|\n<\|end\|>"
)
REASONS = re.compile(r"think|THINK|reasoning_content|inner_prefix")
# For templates that show no reasoning, even in the last turn: how their models write it.
WRITTEN = {
    "<|inner_prefix|>": "<|inner_prefix|>{}<|inner_suffix|>{}",
    "[BEGIN FINAL RESPONSE]": "Here are my reasoning steps:\n{}\n[BEGIN FINAL RESPONSE]\n{}",
    "<|channel>": "<|channel>thought\n{}<channel|>{}",
    "[THINK]": "[THINK]{}[/THINK]{}",
    "<|START_THINKING|>": "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
    "<|content|>": "<|think|>{}<|end|><|begin|>assistant<|content|>{}",
    "</think>": "<think>{}</think>{}",
}


class Template:
    def __init__(self, source: str) -> None:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["</s>"])
        self.source = source
        self._tokenizer = FastTokenizer("", None, backend, False, 256, source, {"bos_token": "", "eos_token": "</s>"})

    def prepare(self, messages: list[dict], **options) -> tuple[str, PreparedInput]:
        chat = Chat(messages, split_reasoning=True, **options)
        prepared = prepare_chat(chat, self._tokenizer, 2**20, lambda: Vocabulary(self._tokenizer, 257, [256]))
        return self._tokenizer.decode(prepared.prompt, special=True), prepared

    def written(self, prompt: str, message: dict, **options) -> str:
        """The template's text for this answer, from where the prompt ends."""
        closed = options.pop("template_options", {}) | {"add_generation_prompt": False}
        whole, _ = self.prepare([USER, message], template_options=closed, **options)
        prompt, whole = (text.rpartition(USER["content"])[2] for text in (prompt, whole))
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        start = len(re.sub(r"(<[^<>]*|\[[A-Z]*)$", "", shared))  # not inside a marker
        return END.split(whole[start:])[0]


def read(prepared: PreparedInput, text: str) -> tuple[str, str, list]:
    parser = StreamParser(prepared.form, eager=True)
    deltas = [parser.read(text[at : at + 3], last=False) for at in range(0, len(text), 3)]
    deltas.append(parser.read("", last=True))
    calls = [(call.name, json.loads("".join(call.pieces))) for call in parser.calls if call.whole]
    return "".join(each.reasoning for each in deltas).strip(), "".join(each.content for each in deltas).strip(), calls


def call_round_trips(template: Template) -> bool:
    """The call is read back, and the next prompt shows it and its result."""
    message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    prompt, prepared = template.prepare([USER], tools=[TOOL])
    calls = read(prepared, template.written(prompt, message, tools=[TOOL]))[2]
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "Saved."}
    following, _ = template.prepare([USER, message, result], tools=[TOOL])
    return calls == [(TOOL["name"], ARGUMENTS)] and "x < 1" in following and "Saved." in following


def reasoning_is_split(template: Template) -> bool:
    options = {"template_options": {"enable_thinking": True}, "reasoning_effort": "high"}
    prompt, prepared = template.prepare([USER], **options)
    message = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
    if THOUGHT not in (text := template.written(prompt, message, **options)):
        form = next((form for marker, form in WRITTEN.items() if marker in template.source), "")
        opening = form.partition("{}")[0]
        text = form.format(THOUGHT, ANSWER).removeprefix(opening * prompt.rstrip().endswith(opening.rstrip()))
    return read(prepared, text)[:2] == (THOUGHT, ANSWER)


def system_messages_stay_in_place(template: Template) -> bool:
    roles = ("system", "user", "assistant", "system", "user")
    prompt, _ = template.prepare([{"role": role, "content": f"Text {index}."} for index, role in enumerate(roles)])
    found = re.findall(r"Text (\d)\.", prompt)
    return "0" in found and [each for each in dict.fromkeys(found) if each != "0"] == list("1234")


CHECKS: dict[str, tuple[Callable[[str], object], Callable[[Template], bool]]] = {
    "A call round-trips": (lambda source: "tools" in source, call_round_trips),
    "Reasoning is split off": (REASONS.search, reasoning_is_split),
    "System messages stay in place": (bool, system_messages_stay_in_place),
}


def main(folder: Path) -> None:
    print("| Check | Templates | Passed | Refused with an error | Wrong |\n|---|---|---|---|---|")
    templates = {path.stem: Template(path.read_text()) for path in sorted(folder.glob("*.jinja"))}
    for title, (applies, check) in CHECKS.items():
        outcomes = Counter[str]()
        for name, template in templates.items():
            if applies(template.source):
                try:
                    outcome, cause = "passed" if check(template) else "wrong", ""
                except DraftwoodError as error:
                    outcome, cause = "refused", str(error)[:100]
                outcomes[outcome] += 1
                if outcome != "passed":
                    print(f"{title}: {name}: {outcome} {cause}", file=sys.stderr)
        print(f"| {title} | {outcomes.total()} | {outcomes['passed']} | {outcomes['refused']} | {outcomes['wrong']} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
