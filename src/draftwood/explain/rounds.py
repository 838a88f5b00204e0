"""One generation, recorded round by round."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from draftwood.costs.table import Costs
from draftwood.engine.engine import Engine
from draftwood.engine.executors.host import StepOutput
from draftwood.processing.output import Generation

_MIN_CURVE_ROWS = 24


@dataclass
class NodeRecord:
    text: str
    depth: int
    score: float  # what the method ranked by, as a probability
    drafter_probability: float  # of the whole path
    accepted: bool
    children: list["NodeRecord"] = field(default_factory=list)  # best first

    def walk(self) -> Iterator["NodeRecord"]:
        """Parents before their children."""
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class RoundRecord:
    number: int  # 0 is the prefill, which has no tree
    text: str  # what became final in this round
    tokens: int = 1
    bonus_token: str = ""  # the target's own token, after the accepted path
    root: NodeRecord | None = None
    rows: int = 0
    cost_curve: list[float] = field(default_factory=list)  # the cost table's seconds for 1, 2, ... rows
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, from the clock


def record_rounds(
    engine: Engine, generation: Generation, costs: Costs, token_text: Callable[[int], str]
) -> Iterator[RoundRecord]:
    request = generation.request
    engine.add(request)
    while engine.busy:
        table = engine.costs or costs
        step = engine.step()
        if step.round:
            rows = len(step.trees[0])
            cost_curve = table.verify(np.arange(1, max(_MIN_CURVE_ROWS, 2 * rows) + 1), 1, step.round.context)
            yield RoundRecord(
                number=request.stats.rounds,
                text=generation.take_text(),
                tokens=len(step.paths[0]),
                bonus_token=token_text(request.tokens[-1]),
                root=_nodes(step, token_text),
                rows=rows,
                cost_curve=cost_curve.tolist(),
                seconds=step.seconds,
            )
        elif request.stats.tokens:
            yield RoundRecord(0, generation.take_text())


def _nodes(step: StepOutput, token_text: Callable[[int], str]) -> NodeRecord:
    tree = step.trees[0]
    nodes = list[NodeRecord]()
    scores, probabilities = np.exp(tree.scores).tolist(), np.exp(tree.path_logprobs).tolist()
    for index, (token, parent) in enumerate(zip(tree.tokens.tolist(), tree.parents.tolist(), strict=True)):
        nodes.append(
            NodeRecord(
                token_text(token), int(tree.depths[index]), scores[index], probabilities[index], index in step.paths[0]
            )
        )
        if parent >= 0:
            nodes[parent].children.append(nodes[-1])
    return nodes[0]
