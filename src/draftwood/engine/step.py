"""What one step of the engine did, and its state while the device runs it."""

from dataclasses import dataclass, field
from typing import Any

from draftwood.core.arrays import Floats
from draftwood.core.drafting import Round
from draftwood.core.tree import Tree
from draftwood.engine.model_runner import RunnerOutput
from draftwood.engine.request import Request
from draftwood.engine.scheduler import SchedulerOutput

STAGES = ("draft", "build", "verify", "commit")


@dataclass
class StepOutput:
    """What one step did. The lists have one entry per decoding request."""

    scheduled: SchedulerOutput
    round: Round | None = None
    trees: list[Tree] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # the accepted nodes, root first
    logits: list[Floats] = field(default_factory=list)  # the target's, one row per node, if `keep_logits`
    seconds: dict[str, float] = field(default_factory=dict)  # by stage

    def checked(self) -> "StepOutput":
        """Raises the error of any request that failed."""
        for request in self.scheduled.requests:
            if request.error:
                raise request.error
        return self


@dataclass
class FailedLaunch:
    """The error from launching the next step early. It is raised when that step is due."""

    error: Exception
    preempted: list[Request]


@dataclass
class LaunchedStep:
    """Its work is queued on the device, and nothing of it has been read or committed."""

    step: StepOutput
    output: RunnerOutput
    rows: int  # the trees' rows in the pass; an upper bound if the trees are still on the device
    host_seconds: float  # spent on scheduling and drafting
    timestamps: tuple[Any, Any, Any]  # from `Backend.timestamp`: at the start, after drafting, and after the pass
