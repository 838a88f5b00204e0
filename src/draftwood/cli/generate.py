import codecs
import json
import re
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Context, Option

from draftwood.cli import options
from draftwood.cli.answer import say_speed, stream_answer
from draftwood.cli.prompt import prompt_text, warn_of_unread_stdin
from draftwood.cli.terminal import say, write_answer
from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.files import expanded
from draftwood.core.structure import checked_structure
from draftwood.text.text_files import decode_text, read_bytes

_JSON_FIELDS = ("text", "token_ids", "finish_reason", "stats")


def generate(
    context: Context,
    model: options.Model,
    prompt: options.Prompt,
    file: Annotated[
        list[str] | None, Option(help="Put this file's text before the prompt; - is stdin. May be repeated.")
    ] = None,
    schema: Annotated[str | None, Option(help="A file with a JSON schema, which the answer then follows.")] = None,
    drafter: options.Drafter = "auto",
    method: options.Method = "auto",
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    raw: options.Raw = False,
    system: options.System = None,
    thinking: options.Thinking = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    kv_dtype: options.KvDtype = "auto",
    kv_tokens: options.KvTokens = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    lora: options.Lora = None,
    costs: options.Costs = None,
) -> None:
    """Answer one prompt."""
    params, loading = options.sampling_params(context), options.load_options(context).checked()
    messages = [*options.opening_messages(system), {"role": "user", "content": prompt_text(prompt, file or ())}]
    if schema is not None:
        params = replace(params, structured_outputs=_read_schema(schema))

    from draftwood.engine.driver import Driver
    from draftwood.loading.answers import Answerer
    from draftwood.loading.loaded import LoadedModel
    from draftwood.loading.source import ModelSource
    from draftwood.methods import parse_method
    from draftwood.text.chat import Chat
    from draftwood.text.output import run_all

    chosen, source = parse_method(method), ModelSource(model, lora=lora)
    options.warn_of_unused_filters(params, source.defaults)
    tokens = source.prompt(messages, raw, options.template_options(thinking))
    loaded = LoadedModel(source, [chosen], loading)
    answerer, chat = Answerer(loaded), Chat(messages, template_options=options.template_options(thinking))
    answer = answerer.chat(chat, params) if schema and not raw else answerer.tokens(tokens, params)
    driver = Driver(loaded.engine(chosen))
    warn_of_unread_stdin("--file -")
    if as_json or schema:
        run_all(driver, answer.choices)
        output = answerer.output(answer)
    if as_json:
        fields = (*_JSON_FIELDS, "content", "reasoning") if schema else _JSON_FIELDS
        print(json.dumps({key: value for key, value in asdict(output).items() if key in fields}))
    elif schema:  # only the JSON goes to stdout
        for line in (output.reasoning or "").splitlines():
            say(line)
        write_answer([_encodable(output.content)])
    else:
        output = stream_answer(driver, answer.choices[0])
    if schema and output.finish_reason == "length":
        warn("The answer reached its limit of tokens, so its JSON is incomplete. Raise --max-tokens.")
    say_speed(output)


def _encodable(text: str) -> str:
    """JSON that stdout's encoding cannot hold gets JSON's own escapes."""
    if codecs.lookup(sys.stdout.encoding).name == "utf-8":
        return text
    return re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)


def _read_schema(name: str) -> dict[str, Any]:
    text = decode_text(read_bytes(expanded(name)), name)
    try:
        return checked_structure({"json": text})
    except DraftwoodError as error:
        raise DraftwoodError(f"{name}: {error}") from error
