"""Fails if any of Draftwood's modules import each other in a cycle: `make lint`.

Imports inside a function or under TYPE_CHECKING count. import-linter misses a cycle through a package's __init__.py.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("draftwood", cache_dir=None)
try:
    TopologicalSorter({module: graph.find_modules_that_directly_import(module) for module in graph.modules}).prepare()
except CycleError as error:
    sys.exit(f"These modules import each other in a cycle: {' -> '.join(error.args[1])}")
