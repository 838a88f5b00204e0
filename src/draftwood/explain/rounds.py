"""One generation, recorded round by round."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from draftwood.costs.table import Costs
from draftwood.engine.engine import Engine, StepOutput
from draftwood.text.output import Generation

_LEAST_CURVE_ROWS = 24


@dataclass
class Node:
    text: str
    depth: int
    score: float  # what the method ranked by, as a probability
    drafter_chance: float  # of the whole path
    accepted: bool
    children: list["Node"] = field(default_factory=list)  # best first

    def walk(self) -> Iterator["Node"]:
        """Parents before their children."""
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class RoundRecord:
    number: int  # 0 is the prefill, which has no tree
    text: str  # what became final in this round
    tokens: int = 1
    own_token: str = ""  # the target's, after the accepted path
    root: Node | None = None
    rows: int = 0
    prices: list[float] = field(default_factory=list)  # the cost table's seconds for 1, 2, ... rows
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, from the clock


def record_rounds(
    engine: Engine, generation: Generation, costs: Costs, spell: Callable[[int], str]
) -> Iterator[RoundRecord]:
    request = generation.request
    engine.add(request)
    while engine.busy:
        table = engine.costs or costs
        step = engine.step()
        if step.round:
            rows = len(step.trees[0])
            prices = table.verify(np.arange(1, max(_LEAST_CURVE_ROWS, 2 * rows) + 1), 1, step.round.context)
            yield RoundRecord(
                number=request.stats.rounds,
                text=generation.take_text(),
                tokens=len(step.paths[0]),
                own_token=spell(request.tokens[-1]),
                root=_nodes(step, spell),
                rows=rows,
                prices=prices.tolist(),
                seconds=step.seconds,
            )
        elif request.stats.tokens:
            yield RoundRecord(0, generation.take_text())


def _nodes(step: StepOutput, spell: Callable[[int], str]) -> Node:
    tree, nodes = step.trees[0], list[Node]()
    scores, chances = np.exp(tree.scores).tolist(), np.exp(tree.path_logprobs).tolist()
    for index, (token, parent) in enumerate(zip(tree.tokens.tolist(), tree.parents.tolist(), strict=True)):
        nodes.append(Node(spell(token), int(tree.depths[index]), scores[index], chances[index], index in step.paths[0]))
        if parent >= 0:
            nodes[parent].children.append(nodes[-1])
    return nodes[0]
