"""Ways to choose a round's tree, one file each."""

from draftwood.core.drafting import Method
from draftwood.core.errors import unknown
from draftwood.methods.auto import Auto
from draftwood.methods.chain import Chain
from draftwood.methods.plain import Plain
from draftwood.methods.settings import configure

METHODS: dict[str, type[Method]] = {"auto": Auto, "plain": Plain, "chain": Chain}


def parse_method(spec: str | Method) -> Method:
    """A method from its name and optional settings, such as `chain:depth=4`."""
    if isinstance(spec, Method):
        return spec
    name, _, settings = str(spec).strip().partition(":")
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return configure(METHODS[name], name, settings)
