"""An agent's work: python benchmarks/agents.py turns MODEL|hybrid [FLAGS], or rewrites > FILE

`turns` holds a conversation of ten turns under a 6,000-token system prompt, and counts the tokens that were prefilled
although the server had seen them, in that same place, in an earlier prompt or answer. `hybrid` is a tiny random model
with Qwen3.5's layers. `rewrites` writes prompts for `draftwood bench`, in which a file comes back with a small change.
"""

import inspect
import json
import os
import runpy
import sys
import urllib.request
from importlib import import_module
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

from serving import serve

SYSTEM_TOKENS, ANSWER_TOKENS = 6000, 96
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read_file", "description": "Reads a file.", "parameters": PATH}}]
# What comes before each turn.
STEPS = (
    *("a question", "a result", "a result", "a new question", "a result", "a side request and a result"),
    *("a new question", "a result", "a new conversation", "a result"),
)
# As Qwen3.5's does, it opens the reasoning for the model, and drops what was reasoned before the user's last message.
HYBRID_TEMPLATE = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}<|start|>assistant\n<think>"
)
# Python's own code, and what to change in it.
REWRITES = {
    "colorsys.rgb_to_hsv colorsys.hsv_to_rgb": "Rename maxc to highest and minc to lowest.",
    "posixpath.relpath": "Add type annotations to the signature.",
    "textwrap.indent fnmatch.filter": "Rename the parameter text to block, and names to paths.",
    "calendar.isleap calendar.leapdays calendar.weekday calendar.monthrange": "Make leapdays raise if y1 > y2.",
    "heapq._siftdown heapq.heappushpop heapq.heapify": "Remove the comments, but keep the docstrings.",
}


def source_of(name):
    """From the module's file, since some of these functions are replaced by native ones."""
    module, function = name.split(".")
    text = inspect.getsource(import_module(module))
    return "".join(inspect.getblock(text[text.index(f"\ndef {function}(") + 1 :].splitlines(keepends=True)))


def rewrites():
    for names, change in REWRITES.items():
        code = "\n\n".join(map(source_of, names.split()))
        content = (
            f"Here is util.py:\n\n```python\n{code}```\n\n{change} Reply with the whole new file and nothing else."
        )
        print(json.dumps({"messages": [{"role": "user", "content": content}]}))


def turns(model, *flags):
    print("| Turn | After | Prompt | Seen before | Prefilled again |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        options = {"temperature": 0}
        if model == "hybrid":
            tiny = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/tiny.py"))
            model = str(tiny["write_model"](Path(folder), max_position_embeddings=2**14, **tiny["KINDS"]["qwen3.5"]))
            tiny["write_tokenizer"](Path(folder), template=HYBRID_TEMPLATE)
            letters = [ord(each) - ord("!") for each in ascii_lowercase]  # so that its answers are text
            options = {"temperature": 1, "seed": 0, "logit_bias": dict.fromkeys(map(str, letters), 100)}
        with serve(model, "--split-reasoning", *flags) as (client, _):
            converse(client.with_options(timeout=3600), model, options)


def converse(client, model, options):
    def post(path, **body):
        url = str(client.base_url).removesuffix("/v1/") + path
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

    def ask(messages, **more):
        return client.chat.completions.create(model=model, messages=messages, logprobs=True, **options, **more)

    manual = post("/tokenize", prompt=inspect.getsource(inspect))["tokens"][:SYSTEM_TOKENS]
    system = {"role": "system", "content": "You are a coding agent.\n" + post("/detokenize", tokens=manual)["prompt"]}
    messages, seen = [system], []
    for turn, step in enumerate(STEPS, 1):
        if "side request" in step:
            ask([{"role": "user", "content": "Give this conversation a title."}], max_tokens=8)
        if "conversation" in step:
            messages = [system]
        if "result" in step:
            call = {"name": "read_file", "arguments": json.dumps({"path": f"part{turn}.py"})}
            calls = messages[-1].setdefault("tool_calls", [{"id": f"call{turn}", "type": "function", "function": call}])
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": f"SIZE = {turn}"} for each in calls]
        else:
            messages.append({"role": "user", "content": f"{turn}. Read part{turn}.py, and tell me what it sets."})
        answer = ask(messages, tools=TOOLS, max_tokens=ANSWER_TOKENS)
        prompt = post("/detokenize", tokens=post("/tokenize", messages=messages, tools=TOOLS)["tokens"])["prompt"]
        shared = max((os.path.commonprefix([prompt, each]) for each in seen), key=len, default="")  # noqa: RUF071
        count = post("/tokenize", prompt=shared, add_special_tokens=False)["count"] if shared else 0
        again = count - answer.usage.prompt_tokens_details.cached_tokens
        print(f"| {turn} | {step} | {answer.usage.prompt_tokens:,} | {count:,} | {again} |", flush=True)
        [choice] = answer.choices
        seen.append(prompt + "".join(each.token for each in choice.logprobs.content))
        messages.append(choice.message.model_dump(exclude_none=True))
        if turn % 3 == 2 and (thought := messages[-1].get("reasoning_content")):  # as if the template respelled its end
            messages[-1] |= dict.fromkeys(("reasoning", "reasoning_content"), thought[: -len(thought) // 5] + "...")


if __name__ == "__main__":
    {"turns": turns, "rewrites": rewrites}[sys.argv[1]](*sys.argv[2:])
