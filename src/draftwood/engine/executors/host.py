"""The round executor, which drafts a step's trees and has the target verify them. This one grows them on the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from draftwood.backends.base import Backend
from draftwood.core.arrays import Floats
from draftwood.core.errors import DraftwoodError
from draftwood.core.grammar_drafts import GrammarLookahead, without_forbidden
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, Round
from draftwood.engine.model_runner import ModelRunner, Prefilling, RunnerOutput
from draftwood.engine.scheduler import SchedulerOutput
from draftwood.methods.base import Method

STAGES = ("draft", "build", "verify", "commit")


@dataclass
class StepOutput:
    """What one step did. The lists have one entry per decoding request."""

    scheduled: SchedulerOutput
    round: Round | None = None  # None if the step only prefills
    grammars: list[GrammarLookahead | None] = field(default_factory=list)  # kept where no method can change them
    trees: list[Tree] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # the accepted nodes, root first
    logits: list[Floats] = field(default_factory=list)  # the target's, one row per node, if `keep_logits`
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))

    @property
    def target_observers(self) -> list[Drafter]:
        """The drafters that want the target's best tokens."""
        drafters = [each.drafter for each in (self.round, self.round and self.round.delegate) if each]
        return [drafter for drafter in drafters if drafter.target_top_k]

    def checked(self) -> "StepOutput":
        """Raises the error of any request that failed."""
        for request in self.scheduled.requests:
            if request.error:
                raise request.error
        return self


@dataclass(frozen=True)
class Verification:
    """A pass of the target that has been queued."""

    output: RunnerOutput
    rows: int  # the trees' rows in the pass; an upper bound if the trees are still on the device
    trees: Callable[[], list[Tree]]


@dataclass(frozen=True)
class LaunchedStep:
    """Its work is queued on the device, and nothing of it has been read or committed."""

    step: StepOutput
    verification: Verification
    backend: Backend
    host_seconds: float  # spent on drafting
    timestamps: tuple[Any, Any, Any]  # from `Backend.timestamp`: at the start, after drafting, and after the pass

    def wait(self) -> RunnerOutput:
        """This fills in the step's trees, and the seconds of the stages so far."""
        step = self.step
        output = self.verification.output
        output.sampled.wait()
        step.trees = self.verification.trees()
        before, drafted, verified = self.timestamps
        building = self.host_seconds - (step.round.acting.draft_wall_seconds if step.round else 0.0)
        step.seconds["build"] += building
        step.seconds["verify"] = self.backend.seconds_between(drafted, verified)
        if step.round:
            step.seconds["draft"] = max(0.0, self.backend.seconds_between(before, drafted) - building)
        return output


class RoundExecutor:
    fixed_shapes = False  # whether a round's levels and rows are paid for even if its trees turn out not to need them

    def __init__(self, runner: ModelRunner, drafter: Drafter) -> None:
        self.runner = runner
        self.drafter = drafter
        self.keep_logits = False  # whether every node's logits are copied to the host

    def overlaps(self, method: Method) -> bool:
        """Whether the next step may be launched before this one's text has been checked for stop strings."""
        # A method's `review` expects every round's whole batch, which a request that leaves in between would break.
        return self.runner.model.backend.captures_graphs and not method._overrides("review")

    def launch(self, step: StepOutput, method: Method) -> LaunchedStep:
        """Draft the trees of the step's round, reserve their pages, and queue the target's pass."""
        backend = self.runner.model.backend
        started = time.perf_counter()
        before = backend.timestamp()
        start_pass = self._prepare(step, method)
        host_seconds = time.perf_counter() - started
        drafted = backend.timestamp()
        verification = start_pass()
        return LaunchedStep(step, verification, backend, host_seconds, (before, drafted, backend.timestamp()))

    def draft(self, round: Round, method: Method) -> list[Tree]:
        """The round's trees, with no verification."""
        try:
            return self._checked(round, method, method.build(round))
        finally:
            self.drafter.end_drafting(round.requests)

    def verify(self, step: StepOutput, method: Method, trees: list[Tree], prefilling: Prefilling) -> Verification:
        """Queue a pass over trees that the host knows, and that have their pages."""
        decoding = list(zip(step.scheduled.decoding, trees, strict=True))
        observers = step.target_observers if decoding and method.needs_drafter else []
        top_k = max((drafter.target_top_k for drafter in observers), default=0)
        output = self.runner.run(decoding, prefilling, self.drafter.feature_layers, top_k, self.keep_logits)
        return Verification(output, sum(map(len, trees)), lambda: trees)

    def _prepare(self, step: StepOutput, method: Method) -> Callable[[], Verification]:
        """Draft the trees. The result queues the pass over them."""
        return self._prepare_trees(step, method, self.draft(step.round, method) if step.round else [])

    def _prepare_trees(self, step: StepOutput, method: Method, drafted: list[Tree]) -> Callable[[], Verification]:
        """Prune each tree to its grammar, its request's length limit, and the memory for the pass and its KV cache."""
        max_rows = self.runner.model.backend.max_rows
        most = max(1, max_rows // len(drafted)) if sum(map(len, drafted)) > max_rows else max_rows
        trees = []
        for request, grammar, tree in zip(step.scheduled.decoding, step.grammars, drafted, strict=True):
            tree = without_forbidden(tree, grammar) if grammar else tree
            room = request.sequence.room(request.cached + len(tree)) - request.cached
            tree = tree.pruned(min(room, most), request.max_depth)
            request.sequence.reserve(request.cached + len(tree))
            trees.append(tree)
        return partial(self.verify, step, method, trees, step.scheduled.prefilling)

    def _checked(self, round: Round, method: Method, trees: list[Tree]) -> list[Tree]:
        """Validate the trees, since methods and drafters can be plug-ins."""
        builder = f"The method {type(method).__name__} with the drafter {self.drafter.name}"
        if len(trees) != len(round.requests):
            raise DraftwoodError(f"{builder} built {len(trees)} trees for {len(round.requests)} requests.")
        for request, tree in zip(round.requests, trees, strict=True):
            if fault := tree.validation_error(request.tokens[-1], self.runner.model.config.vocab_size):
                raise DraftwoodError(f"{builder} built a bad tree: {fault}.")
        return trees
