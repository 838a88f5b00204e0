"""What coding agents and editors send, through the official clients."""

import json
import threading
from contextlib import suppress

import anthropic
import openai
import pytest
import scripted_model
from serving import serve

from draftwood.server.bodies.response_tools import CustomInput
from draftwood.server.parsing import parse_body
from draftwood.server.routes.messages import MessagesRequest
from draftwood.server.routes.responses import ResponsesRequest
from draftwood.text.chat import prepare_chat
from draftwood.text.tokenizer import read_tokenizer
from draftwood.weights.hub import Repository

# A user's message that starts with `@` picks a script with its next character. A tool's result gets the answer.
TEMPLATE = scripted_model.TEMPLATE.replace(
    "{% elif tools and messages[-1].role != 'tool' %}?",
    "{% elif messages[-1].content.startswith('@') %}{{ messages[-1].content[1] }}",
).replace(
    "{% for message in messages %}",
    "{% for message in messages %}{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endif %}",
)
PATCH = '*** Begin\n+print("é")\n*** End'
GRAMMAR = 'start: "*** Begin" LF line+ "*** End"\nline: "+" /.*/ LF\n%import common.LF'
LINES = [f"line {number}\\n" for number in range(6)]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'


SCRIPTS = [
    ["\n", "<think>\nLet", " me", " think.\n</think>\n\n", "It is", " done.", "<|end|>"],
    ["!", "It is"],
    ["1", '<tool_call>\n{"name": "write", "arguments": {"text": "', *LINES, '"}}\n</tool_call>', "<|end|>"],
    [
        "2",
        "<tool_call>",
        '\n{"name": "patch", "arguments": {"input": "*** Begin\\n',
        '+print(\\"é\\")\\n',
        '*** End"}}\n</tool_call>',
        "<|end|>",
    ],
    ["3", call("files__list", {"path": "."}), "<|end|>"],
    ["4", "<think>\nI need it.\n", call("write", {"text": "a"}), "<|end|>"],
    ["5", "<think>\nMaybe ", call("write", {"text": "b"}), " or not.", "<|end|>"],
    ["6", call("tool_search", {"query": "files"}), "<|end|>"],
    ["7", "<think>\nOn", " and on", " and on"],
    [">", "It is"],
    ["8", '<tool_call>\n{"name": "write", "arguments": {"text": "c", ', "oops</tool_call>", "<|end|>"],
    ["<|fim_middle|>", "x = 1\n", "    y = 2\n\n", "z = 3", "<|file_sep|>"],
]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
CODEX_TOOLS = [
    {"type": "function", "name": "write", "strict": False, "parameters": TEXT},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR}},
    {"type": "namespace", "name": "files", "description": "On disk.", "tools": [{"type": "function", "name": "list"}]},
    {"type": "web_search", "external_web_access": False},
]
CHAT_TOOLS = [{"type": "function", "function": {"name": "write", "parameters": TEXT}}]
CLAUDE_TOOLS = [{"name": "write", "input_schema": TEXT}]
WRITTEN = json.loads(f'{{"text": "{"".join(LINES)}"}}')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = scripted_model.write(folder / "model", 2**17, TEMPLATE, SCRIPTS, FIM)
    with serve(folder, model, "--method", "plain", "--temperature", 0, "--kv-tokens", 2**16) as running:
        yield running


def user(text):
    return [{"role": "user", "content": text}]


def respond(server, given, tools=CODEX_TOOLS, **options):
    """The response, which must be the same streamed, and the stream's events."""
    request = {"model": "tiny", "input": given, "tools": tools, "max_output_tokens": 40} | options
    whole, events = (
        server.client.responses.create(**request),
        list(server.client.responses.create(**request, stream=True)),
    )

    def items(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]

    assert items(whole) == items(events[-1].response)
    return whole, events


def message(server, messages, **options):
    request = {"model": "tiny", "max_tokens": 40, "messages": messages} | options
    whole = server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_message()
    assert [getattr(block, "input", block.type) for block in whole.content] == [
        getattr(block, "input", block.type) for block in streamed.content
    ]
    return whole, events


def prompt_of(server, route, body):
    """As the server prepares it."""
    tokenizer = read_tokenizer(Repository(str(server.log.parent / "model")))
    chat = parse_body(route, json.dumps(body).encode()).translate().source
    return tokenizer.decode(prepare_chat(chat, tokenizer, 2**20, pytest.fail).prompt, special=True)


def test_a_hosted_tool_is_left_out_and_named_once_unless_it_is_required(server):
    with_search, _ = respond(server, "Hi", text={"verbosity": "medium"})
    without, _ = respond(server, "Hi", CODEX_TOOLS[:-1])
    assert with_search.output_text == "It is done." and with_search.usage.input_tokens == without.usage.input_tokens
    assert server.log.read_text().count("web_search") == 1 and "unknown field" not in server.log.read_text()
    for tools, choice in ((CODEX_TOOLS, {"type": "web_search"}), (CODEX_TOOLS[-1:], "required")):
        with pytest.raises(openai.BadRequestError, match="web_search"):
            respond(server, "Hi", tools, tool_choice=choice)


@pytest.mark.parametrize("tools", [CODEX_TOOLS, [{"type": "custom", "name": "patch"}]])
def test_a_custom_tools_input_is_streamed_as_text(server, tools):
    response, events = respond(server, "@2", tools)
    [item] = response.output
    assert (item.type, item.name, item.input, item.status) == ("custom_tool_call", "patch", PATCH, "completed")
    deltas = [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"]
    assert len(deltas) == 3 and "".join(deltas) == PATCH
    assert [each.input for each in events if each.type == "response.custom_tool_call_input.done"] == [PATCH]


def test_a_custom_tools_input_follows_its_grammar(server):
    tool = {
        "type": "custom",
        "name": "pick",
        "format": {"type": "grammar", "syntax": "regex", "definition": 'a/"\\n[7]'},
    }
    choice = {"type": "custom", "name": "pick"}
    response, _ = respond(server, "Hi", [tool], tool_choice=choice, reasoning={"effort": "none"}, max_output_tokens=99)
    assert response.output[0].input == 'a/"\n7'
    with pytest.raises(openai.BadRequestError, match="grammar of the tool pick"):
        respond(server, "Hi", [tool | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: gone"}}])


def test_a_call_has_its_namespace_and_a_history_reaches_the_model(server):
    [listed], [patched] = (respond(server, text)[0].output for text in ("@3", "@2"))
    assert (listed.type, listed.namespace, listed.name) == ("function_call", "files", "list")
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    history = [
        *user("Go"),
        listed.model_dump(),
        {"type": "function_call_output", "call_id": listed.call_id, "output": [image]},
        patched.model_dump(),
        {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Applied."},
    ]
    assert respond(server, history)[0].output_text == "It is done."
    body = {"input": history, "tools": CODEX_TOOLS[2:], "text": {"verbosity": "low"}}
    prompt = prompt_of(server, ResponsesRequest, body)
    shown = call("files__list", {"path": "."}), call("patch", {"input": PATCH}), "image was left out", "Applied."
    assert all(each in prompt for each in (*shown, "On disk.", "answers short")) and "AAAA" not in prompt


def test_the_tools_that_a_clients_search_found_can_be_called(server):
    search = [{"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {}}]
    [item] = respond(server, "@6", search)[0].output
    assert (item.type, item.arguments) == ("tool_search_call", {"query": "files"})
    found = {"type": "tool_search_output", "call_id": item.call_id, "tools": CODEX_TOOLS[2:3]}
    [called] = respond(server, [*user("Go"), item.model_dump(), found, *user("@3")], search)[0].output
    assert (called.namespace, called.name) == ("files", "list")


def test_many_tools_are_served_up_to_the_limit(server):
    def named(count):
        return [{"type": "function", "name": f"f{number}"} for number in range(count)]

    assert (
        server.anthropic.messages.count_tokens(
            model="tiny",
            messages=user("Hi"),
            tools=[{"name": each["name"], "input_schema": {}} for each in named(1024)],
        ).input_tokens
        > 1024
    )
    assert server.chat("Hi", tools=[{"type": "function", "function": {"name": each["name"]}} for each in named(200)])
    with pytest.raises(openai.BadRequestError, match="1,024 tools"):
        respond(server, "Hi", [*named(1023), CODEX_TOOLS[2] | {"tools": named(2)}])
    with pytest.raises(openai.BadRequestError, match="both be called 'files__list'"):
        respond(server, "Hi", [{"type": "function", "name": "files__list"}, CODEX_TOOLS[2]])


def test_the_billing_line_never_reaches_the_model(server):
    def usage(system):
        answer = server.anthropic.messages.create(model="tiny", max_tokens=1, system=system, messages=user("Hi"))
        return answer.usage.input_tokens, answer.usage.cache_read_input_tokens

    rules, line = "Be careful. " * 50, "x-anthropic-billing-header: cc_version=2.1; cch={};"
    total = sum(usage(rules))
    assert usage([{"type": "text", "text": line.format("a1b2c")}, {"type": "text", "text": rules}]) == (1, total - 1)
    assert usage(f"{line.format('f00d1')}\n{rules}") == (1, total - 1)


def test_a_late_system_message_leaves_the_earlier_turns_as_they_were(server):
    earlier = [*user("One"), {"role": "assistant", "content": "Two"}]
    late = [*earlier, {"role": "system", "content": "Three"}, *user("Four")]
    assert message(server, late, system="Zero")[0].stop_reason == "end_turn"
    before, after = (prompt_of(server, MessagesRequest, {"system": "Zero", "messages": m}) for m in (earlier, late))
    assert after.startswith(before) and after.index("Two") < after.index("Three") < after.index("Four")


def test_a_side_request_is_served_by_the_loaded_model(server):
    assert message(server, user("Hi"), model="claude-haiku-4-5")[0].model == "tiny"
    assert server.anthropic.messages.count_tokens(model="claude-haiku-4-5", messages=user("Hi")).input_tokens
    with pytest.raises(anthropic.NotFoundError):
        message(server, user("Hi"), model="other")


def test_a_results_parts_that_cannot_be_shown_are_named(server):
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    parts = [
        {"type": "text", "text": "Here."},
        {"type": "image", "source": source},
        {"type": "tool_reference", "tool_name": "deploy"},
        {"type": "document", "source": source},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A note."}},
    ]
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "write", "input": {}}]}
    messages = [*user("Go"), used, *user([{"type": "tool_result", "tool_use_id": "a", "content": parts}])]
    assert message(server, messages, tools=CLAUDE_TOOLS)[0].stop_reason == "end_turn"
    prompt = prompt_of(server, MessagesRequest, {"messages": messages})
    shown = "Here.", "image was left out", "deploy", "document was left out", "A note."
    assert all(each in prompt for each in shown) and "AAAA" not in prompt


@pytest.mark.parametrize("length", [2**16, 2**17 + 5])
def test_an_overflow_has_the_words_and_counts_that_start_a_compaction(server, length):
    messages = user("a" * length)
    count = server.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        message(server, messages)
    assert caught.value.body["error"]["message"] == f"prompt is too long: {count} tokens > {2**16 - 1} maximum"


def test_thinking_settings_hold(server):
    thought, answer = message(server, user("@7"), thinking={"type": "enabled", "budget_tokens": 3})[0].content
    assert (thought.thinking, answer.text) == ("On and on and on and on", "It is done.")
    assert [each.type for each in message(server, user("Hi"), thinking={"type": "between_tools"})[0].content] == [
        "text"
    ]


def test_arguments_stream_on_every_route(server):
    chunks = list(server.chat("@1", tools=CHAT_TOOLS, stream=True))
    deltas = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert [bool(each.id) for each in deltas] == [True] + [False] * (len(deltas) - 1)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    _, events = respond(server, "@1", CODEX_TOOLS[:1])
    answer, blocks = message(server, user("@1"), tools=CLAUDE_TOOLS)
    assert (answer.stop_reason, answer.content[0].input) == ("tool_use", WRITTEN)
    for pieces in (
        [each.function.arguments for each in deltas],
        [each.delta for each in events if each.type == "response.function_call_arguments.delta"],
        [each.partial_json for each in blocks if each.type == "input_json"],
    ):
        assert len(pieces) > len(LINES) and json.loads("".join(pieces)) == WRITTEN


def test_a_call_that_is_cut_off_leaves_no_markup(server):
    [choice] = server.chat("@1", tools=CHAT_TOOLS, max_tokens=3).choices
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert choice.message.tool_calls[0].function.arguments == '{"text": "line 0\\nline 1\\n'
    response, _ = respond(server, "@1", CODEX_TOOLS[:1], max_output_tokens=3)
    assert (response.status, [item.status for item in response.output]) == ("incomplete", ["incomplete"])
    answer, _ = message(server, user("@1"), tools=CLAUDE_TOOLS, max_tokens=3)
    assert (answer.stop_reason, [block.input for block in answer.content]) == ("max_tokens", [{}])


def test_a_malformed_call_is_content_and_is_never_finished_in_a_stream(server):
    [choice] = server.chat("@8", tools=CHAT_TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls) == ("".join(SCRIPTS[10][1:3]), None)
    chunks = [chunk.choices[0] for chunk in server.chat("@8", tools=CHAT_TOOLS, stream=True)]
    assert "".join(each.delta.content or "" for each in chunks) == choice.message.content
    assert "".join(c.function.arguments for each in chunks for c in each.delta.tool_calls or ()) == '{"text": "c"'
    assert chunks[-1].finish_reason == choice.finish_reason == "stop"
    with pytest.raises(ValueError, match=r"JSON|line"):  # as for Anthropic's own malformed calls
        message(server, user("@8"), tools=CLAUDE_TOOLS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"path": "a", "input": "b"}', "b"), ('{"text": "b"}', "b"), ("{}", ""), ('{"a": "b", "c": 1}', None)],
)
def test_a_free_text_input_is_found_however_the_model_names_it(arguments, expected):
    custom = CustomInput()
    assert "".join(map(custom.read, arguments)) + custom.rest() == (arguments if expected is None else expected)


def test_a_call_counts_inside_an_unclosed_think_only_if_it_ends_the_turn(server):
    answer, _ = message(server, user("@4"), tools=CLAUDE_TOOLS)
    assert (answer.content[0].thinking, answer.content[1].input) == ("I need it.", {"text": "a"})
    assert server.chat("@4", tools=CHAT_TOOLS).choices[0].finish_reason == "tool_calls"
    answer, _ = message(server, user("@5"), tools=CLAUDE_TOOLS)
    assert answer.stop_reason == "end_turn" and answer.content[0].thinking.endswith("</tool_call> or not.")


def test_a_waiting_stream_gets_heartbeats_that_its_client_reads(tmp_path):
    model = scripted_model.write(tmp_path / "model", 2**20)
    with serve(tmp_path, model, "--method", "plain", "--max-batch", 1, "--kv-tokens", 2**20) as server:
        # Two requests that each have one choice take no turns, so the others wait until this one is closed.
        running = server.complete("~", stream=True)
        next(running)
        threading.Thread(target=lambda: read_until_closed(running), daemon=True).start()
        chat = server.chat("Hi", stream=True)
        responses = server.client.responses.create(model="tiny", input="Hi", stream=True)
        messages = server.send("/v1/messages", {"messages": user("Hi"), "stream": True}).getresponse()
        assert [next(chat).choices[0].delta.role for _ in range(2)] == ["assistant", None]
        assert [next(responses).type for _ in range(3)][1:] == ["response.in_progress"] * 2
        assert [messages.readline() for _ in range(4)][3] == b"event: ping\n"
        running.close()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat).endswith(scripted_model.ANSWER)
        assert list(responses)[-1].response.output_text == scripted_model.ANSWER
        assert b"message_stop" in messages.read()


def read_until_closed(stream):
    with suppress(Exception):
        for _ in stream:
            pass


def test_a_suffix_fills_in_the_middle(server):
    answer = server.complete("def f():\n    ", suffix="\n<|file_sep|>")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("x = 1\n    y = 2\n\nz = 3", "stop")
    assert answer.usage.prompt_tokens == 3 + len("def f():\n    \n<|file_sep|>")  # a quoted token stays text
    with pytest.raises(openai.BadRequestError, match="suffix"):
        server.complete("a", suffix="b", echo=True)


def test_infill_takes_what_llama_cpps_editor_plug_ins_send(server):
    body = {"input_prefix": "def f():\n", "prompt": "    ", "input_suffix": "\n", "n_predict": 9, "id_slot": 0}
    body |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "t_max_predict_ms": 10**6}
    body |= {"input_extra": [{"filename": "a.py", "text": "import os\n" * 20, "time": [1, 2]}]}
    assert server.post("/infill", body | {"n_predict": 0})["content"] == ""
    answer = server.post("/infill", body)
    assert (answer["content"], answer["stop_type"]) == ("x = 1\n    y = 2\n\nz = 3", "eos")
    assert answer["timings"]["cache_n"] == answer["tokens_evaluated"] - 1 > 200
    chosen = {"n_indent": 4, "n_cmpl": 2, "response_fields": ["content", "timings/predicted_n"]}
    assert server.post("/infill", body | chosen) == [{"content": "x = 1\n    y = 2\n\n", "timings/predicted_n": 3}] * 2
    lines = server.raw("/infill", body | {"stream": True, "stop": ["y ="]})[1].split("\n\n")[:-1]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert ("".join(each["content"] for each in events), events[-1]["stopping_word"]) == ("x = 1\n    ", "y =")


def test_a_model_with_no_tokens_for_it_cannot_fill_in_the_middle(tmp_path):
    with serve(tmp_path, scripted_model.write(tmp_path / "model"), "--method", "plain") as server:
        for path, body in (
            ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
            ("/v1/completions", {"prompt": "a", "suffix": "b"}),
        ):
            status, text = server.raw(path, body)
            assert status == 400 and "no fill-in-the-middle tokens" in text
