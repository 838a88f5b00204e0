"""Reading a method's settings from text such as `depth=4,top_k=10`."""

import math
from contextlib import suppress
from dataclasses import field, fields, is_dataclass
from typing import Any, get_args, get_type_hints

from draftwood.core.drafting import Method
from draftwood.core.errors import DraftwoodError, brief, unknown
from draftwood.core.params import checked_number

MAX_DEPTH = 64
MAX_NODES = 4096
MAX_WIDTH = 256


def setting(default: Any, least: float = -math.inf, most: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    """A dataclass field that users can set, with the values that it allows."""
    return field(default=default, metadata={"bounds": (least, most), "choices": choices})


def configure(method: type[Method], name: str, text: str) -> Method:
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
