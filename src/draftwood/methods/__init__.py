"""Ways to choose a round's tree, one file each, and how one is made from its name and settings."""

import math
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, get_args, get_type_hints

from draftwood.core.errors import DraftwoodError, brief, unknown
from draftwood.core.params import checked_number
from draftwood.core.plugins import SEPARATOR, load_plugin
from draftwood.methods.auto import Auto
from draftwood.methods.base import Method
from draftwood.methods.caddtree import CaDDTree
from draftwood.methods.cast import Cast
from draftwood.methods.chain import Chain
from draftwood.methods.dartree import DARTree
from draftwood.methods.ddtree import DDTree
from draftwood.methods.dominotree import DominoTree
from draftwood.methods.eagle import Eagle
from draftwood.methods.plain import Plain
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
        return _configure(load_plugin(place, name, Method), name, settings)
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return _configure(METHODS[name], name, settings)


def _configure(method: type[Method], name: str, text: str) -> Method:
    known: dict[str, Any] = {each.name: each for each in fields(method) if each.init} if is_dataclass(method) else {}
    values: dict[str, object] = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in known:
            raise unknown(f"setting of {name},", key, known)
        if key in values or not value:
            raise DraftwoodError(f"Give {name}'s setting {key} once, with a value, as in {name}:{key}=VALUE.")
        hint = get_type_hints(method)[key]
        values[key] = _convert(f"{name}'s {key}", value, (get_args(hint) or [hint])[0], known[key].metadata)
    try:
        return method(**values)
    except (TypeError, ValueError) as error:
        raise DraftwoodError(f"Cannot make {name}: {brief(error)}. Check its settings.") from error


def _convert(name: str, text: str, kind: type, limits: Any) -> object:
    if kind in (int, float):
        value: object = text
        with suppress(ValueError):
            value = kind(text)
        return checked_number(name, value, kind, *limits.get("bounds", (-math.inf, math.inf)))
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise unknown(f"value for {name},", text, ("true", "false"))
        return text.lower() == "true"
    if limits.get("choices") and text not in limits["choices"]:
        raise unknown(f"value for {name},", text, limits["choices"])
    return text
