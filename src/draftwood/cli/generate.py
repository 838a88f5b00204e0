"""`draftwood generate`."""

import codecs
import json
import re
import sys
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from draftwood.cli import options
from draftwood.cli.answer import load_for_prompt, say_speed, stream_answer
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.prompt import check_unread_stdin, prompt_text, read_schema
from draftwood.cli.terminal import say, write_answer
from draftwood.core.errors import DraftwoodError, warn

_JSON_FIELDS = ("text", "token_ids", "finish_reason", "stats")


@with_shared(*options.ANSWERING, "raw", "as_json", "kv_tokens")
def generate(
    shared: Shared,
    prompt: options.Prompt,
    file: Annotated[
        list[str] | None, Option(help="Put this file's text before the prompt; - is stdin. May be repeated.")
    ] = None,
    schema: options.Schema = None,
) -> None:
    """Answer one prompt."""
    params = shared.sampling_params()
    loading = shared.load_options().checked()
    messages = [*shared.new_conversation(), {"role": "user", "content": prompt_text(prompt, file or ())}]
    if schema is not None:
        params = replace(params, structured_outputs=read_schema(schema))

    from draftwood.engine.driver import Driver
    from draftwood.processing.input import InputProcessor
    from draftwood.processing.output import OutputProcessor
    from draftwood.processing.run import run_all
    from draftwood.text.chat import Chat

    loaded, method, tokens = load_for_prompt(shared, loading, params, messages)
    inputs = InputProcessor(loaded)
    chat = Chat(messages, template_options=shared.template_options)
    choices = inputs.from_chat(chat, params) if schema and not shared.raw else inputs.from_tokens(tokens, params)
    driver = Driver(loaded.engine(method))
    check_unread_stdin("--file -")
    if shared.as_json or schema:
        run_all(driver, choices)
        output = OutputProcessor(loaded.tokenizer, choices).output()
    if shared.as_json:
        fields = (*_JSON_FIELDS, "content", "reasoning") if schema else _JSON_FIELDS
        print(json.dumps({key: value for key, value in asdict(output).items() if key in fields}))
    elif schema:  # only the JSON goes to stdout
        for line in (output.reasoning or "").splitlines():
            say(line)
        write_answer([_encodable(output.content)])
    else:
        output = stream_answer(driver, choices[0])
    say_speed(output)
    at_limit = output.finish_reason == "length"
    if schema and (at_limit or (shared.stop and not _is_json(output.content))):
        remedy = "Raise --max-tokens" if at_limit else "Leave out --stop"
        problem = f"The answer was cut off, so its JSON is incomplete. {remedy}."
        if not (shared.as_json and at_limit):  # there, `finish_reason` tells a program
            raise DraftwoodError(problem)
        warn(problem)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _encodable(text: str) -> str:
    """JSON that stdout's encoding cannot hold gets JSON's own escapes."""
    if codecs.lookup(sys.stdout.encoding).name == "utf-8":
        return text
    return re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
