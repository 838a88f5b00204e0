"""Ways to choose a round's tree, one file each."""

from draftwood.core.drafting import Method
from draftwood.core.errors import unknown
from draftwood.core.plugins import SEPARATOR, load_plugin
from draftwood.methods.auto import Auto
from draftwood.methods.caddtree import CaDDTree
from draftwood.methods.cast import Cast
from draftwood.methods.chain import Chain
from draftwood.methods.dartree import DARTree
from draftwood.methods.ddtree import DDTree
from draftwood.methods.dominotree import DominoTree
from draftwood.methods.eagle import Eagle
from draftwood.methods.plain import Plain
from draftwood.methods.settings import configure
from draftwood.methods.taps import Taps

METHODS: dict[str, type[Method]] = {
    method.__name__.lower(): method
    for method in (Auto, Plain, Chain, Eagle, Cast, DDTree, CaDDTree, Taps, DominoTree, DARTree)
}


def parse_method(spec: str | Method) -> Method:
    """A method from its name and optional settings, such as `chain:depth=4` or `mine.py::Comb:teeth=3`."""
    if isinstance(spec, Method):
        return spec
    place, separator, rest = str(spec).strip().rpartition(SEPARATOR)
    name, _, settings = rest.partition(":")
    if separator:
        return configure(load_plugin(place, name, Method), name, settings)  # type: ignore[type-abstract]
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return configure(METHODS[name], name, settings)
