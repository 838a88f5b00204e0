"""Running a round: on the host, or in CUDA graphs. The engine does not know which."""

from draftwood.drafters.base import Drafter
from draftwood.engine.executors.host import RoundExecutor
from draftwood.engine.model_runner import ModelRunner


def executor_for(runner: ModelRunner, drafter: Drafter) -> RoundExecutor:
    if not drafter.capturable:
        return RoundExecutor(runner, drafter)
    from draftwood.engine.executors.graph import GraphExecutor  # imports PyTorch

    return GraphExecutor(runner, drafter)
