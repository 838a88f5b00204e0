import json
from dataclasses import asdict

from typer import Context

from draftwood.cli import options
from draftwood.cli.answer import say_speed, stream_answer


def generate(
    context: Context,
    model: options.Model,
    prompt: options.Prompt,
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
    costs: options.Costs = None,
) -> None:
    """Answer one prompt."""
    params = options.sampling_params(context)
    messages = [*options.opening_messages(system), {"role": "user", "content": options.prompt_text(prompt)}]

    from draftwood.llm.loaded import Loaded
    from draftwood.llm.runner import Runner
    from draftwood.llm.source import Source
    from draftwood.methods import parse_method

    chosen, source = parse_method(method), Source(model)
    options.warn_of_idle_filters(params, source.defaults)
    tokens = source.prompt(messages, raw, options.template_options(thinking))
    loaded = Loaded(source, [chosen], drafter, device, dtype, quantize, costs)
    runner, generation = Runner(loaded.engine(chosen)), loaded.generation(tokens, params)
    if as_json:
        [output] = runner.run([generation])
        print(json.dumps({key: value for key, value in asdict(output).items() if key != "logprobs"}))
    else:
        output = stream_answer(runner, generation)
    say_speed(output)
