"""A method that states a plan, so that its trees grow on the host or, on a GPU, in a CUDA graph.

draftwood bench MODEL --method examples/plan.py::Wedge:width=6
"""

from dataclasses import dataclass

from draftwood import Method, Plan, Query


@dataclass
class Wedge(Method):
    """Each level has one node fewer than the last, and its best two are expanded."""

    width: int = 4
    budget: int = 8

    def plan(self, round):
        level_widths = range(self.width, 0, -1)
        return Plan(Query(top_k=self.width), level_widths, self.budget, frontier_width=2)
