"""Prompts to train on when none are given. They are model-written, and made by filling in templates."""

import random
from collections.abc import Iterator
from itertools import product

from draftwood.text.prompt_files import FilePrompt

BUILT_IN_NAME = "built-in prompts"
_TOPICS = """volcanoes, beekeeping, the printing press, sleep, public libraries, inflation, coral reefs, chess openings,
the Silk Road, solar panels, sourdough bread, the immune system, jazz, city cycling, black holes, password managers,
the Roman Empire, composting, remote work, marathon training, bird migration, electric cars, the water cycle, origami,
renting a first flat, earthquakes, learning a language, the Apollo missions, coffee roasting, antibiotics, glaciers,
saving for retirement, film editing, container shipping, house plants, job interviews, tides, recycling plastic,
the French Revolution, satellite navigation, first aid, night trains, photography, deserts, public speaking, whales"""
_CHAT = """Explain the basics of {} to a beginner.
What are three common misconceptions about {}?
Write a short blog post about {}.
Give me five surprising facts about {}, as a numbered list.
Write an email that invites my colleagues to a lunchtime talk on {}.
Make a quiz of four questions about {}, with the answers.
Outline a ten-minute presentation on {}.
Write a dialogue in which a child asks a grandparent about {}.
Write a short story that involves {}.
Define six terms that people use when they discuss {}.
I have one weekend to learn about {}. Make me a plan.
Describe {} in two sentences, and then translate those into Spanish.
Return a JSON object about {}, with a title, a summary and a list of keywords.
Why do people disagree about {}? Give the arguments on each side.
Write a poem about {}.
What should I read or try first if I am curious about {}, and why?"""
_LANGUAGES = ("Python", "JavaScript", "Java", "C++", "Go", "Rust")
_TASKS = """finds the longest word in a sentence, converts Roman numerals to integers, rotates a matrix by 90 degrees,
checks whether brackets are balanced, computes a moving average, groups words that are anagrams, transposes a table,
finds the depth of a binary tree, run-length encodes a string, formats a number of seconds as hours and minutes,
counts the lines of a file, finds the shortest path in a grid, flattens a nested list, validates a date,
computes the median of a list, retries a call that fails, splits a list into chunks, detects a cycle in a graph,
computes the edit distance of two strings, parses a query string, finds the most frequent element of a list"""
_CODE = """Write a {} function that {}.
Write a {} function that {}, and unit tests for it.
How would I write {} code that {}? Explain each step, and the complexity."""
_MATHS = """A tank holds {a}0 litres and loses {b} litres an hour. How much is left after {c} hours? Show your steps.
Mia buys {b} books at ${a} each, and gets ${c} off the total. How much does she pay? Explain.
Solve for x, step by step: {b}x + {c} = {a}.
A garden is {a} m long and {b} m wide. A fence costs ${c} a metre. Work out its area, and the cost of fencing it.
A bag has {b} red and {c} blue marbles. What is the probability of drawing two red ones in a row?
A jacket costs ${a}0. Its price falls by {b}0%, and then rises by {c}%. Work out the final price.
A cyclist rides at {a} km/h for {b} hours, and then rests for {c} hours. What is her average speed? Explain.
Find the derivative of {b}x^{c} - {a}x, and its value at x = 1."""
_NUMBERS_PER_PROBLEM = 30


def built_in_prompts() -> list[FilePrompt]:
    return [
        FilePrompt([{"role": "user", "content": text}], category, f"The {BUILT_IN_NAME}") for category, text in _texts()
    ]


def _texts() -> Iterator[tuple[str, str]]:
    for template, topic in product(_CHAT.splitlines(), _TOPICS.split(",")):
        yield "chat", template.format(topic.strip())
    for template, language, task in product(_CODE.splitlines(), _LANGUAGES, _TASKS.split(",")):
        yield "code", template.format(language, task.strip())
    draw = random.Random(0).randint
    for template in _MATHS.splitlines() * _NUMBERS_PER_PROBLEM:
        yield "maths", template.format(a=draw(12, 48), b=draw(2, 8), c=draw(2, 9))
