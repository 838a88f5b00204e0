"""What applications gain, with the compared runs taking turns: python benchmarks/applications.py CASE [DRAFTER]

rows        200 short rows under one system prompt of 300 tokens, with and without prefix caching.
prediction  Three small edits to a text of 300 tokens: no prediction, the original, a useless one, and perfect drafts.
schema      Filling a schema of 10 fields, with and without the grammar's drafts.
"""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np

from draftwood import LLM, Children, Drafter, SamplingParams
from draftwood.engine.engine import Engine
from draftwood.methods import parse_method
from draftwood.processing.input import InputProcessor
from draftwood.text.chat import Chat
from draftwood.text.conversation.render import encode_conversation

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RULES = """You sort messages that customers send to a bicycle shop. Answer each with one word: repair, order, \
refund or other.

Say repair if the customer describes something broken, worn or noisy, asks for a service, or wants to know whether a \
bicycle that is in the workshop is ready. Punctures, brakes, gears, chains, wheels and lights that stopped working all \
count, and so do yearly checks and the assembly of a bicycle that was bought elsewhere.

Say order if the customer wants to buy or reserve something, asks about stock, sizes, colours, prices or delivery, or \
wants to change an order that has not been sent yet. Questions about gift cards and about paying in instalments \
count too.

Say refund if the customer wants money back, wants to return or exchange something that has arrived, was charged \
twice, or asks how long a refund will take. A broken item that they want to send back is a refund, not a repair.

Say other for everything else: opening hours, directions, jobs, praise, complaints about staff, offers from suppliers, \
group rides, and messages that make no sense.

If a message fits two kinds, choose the one that the customer mentions first. Do not explain your answer, do not greet \
the customer, and do not add a full stop. Write the word in lower case. Messages may be rude, misspelled or short, \
and some come from people who have never bought anything from us. Treat them all alike."""
TEXTS = {
    "prose": (
        """The ferry to Halvøy leaves the north quay at seven each morning and returns shortly before dusk. The \
crossing takes fifty minutes in calm weather, and a little over an hour when the wind comes from the west. Tickets are \
sold at the green kiosk beside the fish market, where you can also borrow a map of the footpaths.

Only forty people live on the island all year. Most of them keep sheep or work at the weather station, which has \
stood on the highest hill since 1921. The old school closed long ago and is now a small museum, with a fine \
collection of nets, lamps and letters from sailors. A retired teacher opens it on request, and will gladly make tea.

From the landing stage, a gravel road climbs past the chapel to the lighthouse. Walkers should allow two hours for the \
round trip, and wear boots, because the last stretch crosses a marsh. Puffins nest on the cliffs below the lighthouse \
from April until August, and seals often rest on the flat rocks at low tide.

There is no shop on the island, so bring food and water for the day. Dogs are welcome, but must be kept on a lead near \
the sheep. If fog stops the evening ferry, the chapel keeps blankets and a stove for those who must stay the night.""",
        'Change "seven" to "eight", "green kiosk" to "red hut", and "two hours" to "three hours".',
    ),
    "code": (
        """class Shelf:
    def __init__(self, capacity=100):
        self.capacity = capacity
        self.items = {}

    def add(self, name, count=1):
        if count <= 0:
            raise ValueError("count must be positive")
        if self.total() + count > self.capacity:
            raise OverflowError("the shelf is full")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count=1):
        held = self.items.get(name, 0)
        if count > held:
            raise KeyError(f"only {held} of {name} are left")
        if count == held:
            del self.items[name]
        else:
            self.items[name] = held - count

    def total(self):
        return sum(self.items.values())

    def most_common(self, limit=3):
        ranked = sorted(self.items.items(), key=lambda pair: -pair[1])
        return [name for name, count in ranked[:limit]]

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        lines.append(f"{self.total()} of {self.capacity} places are used")
        return "; ".join(lines)""",
        'Change the default capacity to 250, the message "the shelf is full" to "no room", and the default limit to 5.',
    ),
}
PEOPLE = [
    "Marta Quine, 41, is a surveyor at Holt Maps in Bergen, Norway. She joined in 2016 and is a married mother of two.",
    "Dev Rao (29) has cooked at the Blue Fig in Pune, India, since 2021. He is single, with no children.",
    "Our new pilot at Skyline Air is Ana Ruiz, aged 35, of Quito in Ecuador. She came in 2024 with husband and son.",
    "Tom Eke, a widower of 63 with three children, has taught at Northgate School in Leeds, England, from 1998 on.",
]
_TEXT_FIELDS = ("first_name", "last_name", "occupation", "employer", "city", "country")
FIELDS = {name: {"type": "string"} for name in _TEXT_FIELDS} | {"is_married": {"type": "boolean"}}
FIELDS |= {name: {"type": "integer"} for name in ("age", "start_year", "number_of_children")}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


class Perfect(Drafter):
    def __init__(self, text):
        self._text = text

    def begin(self, requests, query):
        return self._child(len(requests[0].tokens))

    def expand(self, requests, level, query):
        return self._child(len(requests[0].tokens) + level.depth)

    def _child(self, position):
        known = position < len(self._text)
        return Children(np.array([[[self._text[position] if known else 0]]]), np.array([[[0 if known else -np.inf]]]))


def race(runs: dict) -> dict[str, float]:
    """Each run is an engine and a request. Whichever has used the least time takes the next step."""
    for engine, request in runs.values():
        engine.add(request)
    while busy := [run for run in runs.values() if run[0].busy]:
        min(busy, key=lambda run: run[1].stats.decode_seconds)[0].step().checked()
    assert len({tuple(request.tokens) for _, request in runs.values()}) == 1, "the outputs differ"
    print({name: f"{each.stats.decode_seconds:.2f} s, {each.stats.rounds} rounds" for name, (_, each) in runs.items()})
    return {name: request.stats.decode_seconds for name, (_, request) in runs.items()}


def rows(drafter):
    things = ["front brake", "chain", "saddle", "rear light", "helmet", "pump", "bell", "basket", "lock", "tyre"]
    says = [
        "My {} is broken",
        "Do you have a {} in stock",
        "I want to return the {}",
        "I love my new {}",
        "Is the {} on sale",
    ]
    lines = [f"{say.format(thing)}{end}" for end, say, thing in product([".", ", thanks.", "!", " now."], says, things)]
    chats = [[{"role": "system", "content": RULES}, {"role": "user", "content": line}] for line in lines]
    llms, seconds = {count: LLM(MODEL, drafter, prefixes=count) for count in (None, 0)}, defaultdict(float)
    for start, prefixes in product(range(0, len(chats), 50), llms):
        started = time.perf_counter()
        outputs = llms[prefixes].chat(chats[start : start + 50], SamplingParams(max_tokens=4, temperature=0))
        seconds[prefixes] += time.perf_counter() - started
        print(prefixes, f"{seconds[prefixes]:.1f} s; a prompt has {outputs[0].stats.prompt_tokens} tokens", flush=True)
    print(f"prefix caching: {seconds[0] / seconds[None]:.2f}x")


def prediction(drafter):
    llm, totals = LLM(MODEL, drafter), defaultdict(float)
    loaded, params = llm._loaded, SamplingParams(max_tokens=400, temperature=0)
    engines = {name: loaded.engine(parse_method("auto")) for name in ("none", "original", "useless")}
    for (text, edits), (other, _) in zip(TEXTS.values(), reversed(TEXTS.values()), strict=True):
        messages = [{"role": "user", "content": f"{text}\n\n{edits} Give the whole text again, with no other change."}]
        prompt = encode_conversation(loaded.tokenizer, messages, loaded.context, {})
        [output] = llm.chat(messages, params)
        print(f"{len(output.token_ids)} tokens:", output.text)
        given = {"none": None, "original": text, "useless": other}
        runs = {
            name: (
                engines[name],
                InputProcessor(loaded).generation(prompt, replace(params, prediction=given[name])).request,
            )
            for name in engines
        }
        for depth in (15, 31, 63):
            perfect = Engine(loaded.runner, Perfect(prompt + output.token_ids), parse_method(f"chain:depth={depth}"))
            runs[depth] = perfect, InputProcessor(loaded).generation(prompt, params).request
        seconds = race(runs)
        for name in engines:
            totals[name] += seconds.pop(name)
        totals["perfect"] += min(seconds.values())
    for other in ("perfect", "none"):
        print(f"the original: {totals[other] / totals['original']:.2f}x of {other}")
    print(f"a useless prediction: {totals['none'] / totals['useless']:.3f}x of none")


def schema(drafter):
    loaded, totals = LLM(MODEL, drafter)._loaded, defaultdict(float)
    engines = {name: loaded.engine(parse_method("auto")) for name in ("with", "without")}
    params = SamplingParams(max_tokens=200, temperature=0, structured_outputs={"json": SCHEMA})
    inputs = InputProcessor(loaded)
    for person in PEOPLE:
        chat = Chat([{"role": "user", "content": f"{person}\n\nDescribe this person as JSON."}])
        requests = {name: inputs.from_chat(chat, params)[0].request for name in engines}
        requests["without"].sampler.grammar_lookahead = lambda text: None
        for name, seconds in race({name: (engines[name], requests[name]) for name in engines}).items():
            totals[name] += seconds
    print(f"the grammar's drafts: {totals['without'] / totals['with']:.2f}x")


if __name__ == "__main__":
    cases = {"rows": rows, "prediction": prediction, "schema": schema}
    if len(sys.argv) < 2 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    cases[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else "auto")
