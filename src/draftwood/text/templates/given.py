"""Chat templates that do not come with the model's files: the user's own, and plain ones for common families."""

import os
import re

from draftwood.core.errors import DraftwoodError
from draftwood.core.files import expanded
from draftwood.text.text_files import decode_text, read_bytes

_GO_FIELD = re.compile(r"\{\{-? *((if|range) +)?\.[A-Z]")  # as in "{{ .Prompt }}"


def _turns(start: str, after_role: str, end: str, assistant: str = "assistant", system: str = "system") -> str:
    names = {"assistant": assistant, "system": system}
    role = f"{names}.get(message.role, message.role)"
    return (
        f"{{% for message in messages %}}{{{{ {start!r} + {role} + {after_role!r} + message.content + {end!r} }}}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {start + assistant + after_role!r} }}}}{{% endif %}}"
    )


# By the marker that starts a turn. None describes tools, so those go into the system prompt.
_FAMILY_TEMPLATES = {
    "<|im_start|>": _turns("<|im_start|>", "\n", "<|im_end|>\n"),
    "<|start_header_id|>": _turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    "<start_of_turn>": _turns("<start_of_turn>", "\n", "<end_of_turn>\n", "model", system="user"),
}


def family_template(go_template: str) -> str:
    """A Jinja template for the turns that Ollama's Go template writes, or an empty string."""
    return next((template for marker, template in _FAMILY_TEMPLATES.items() if marker in go_template), "")


def read_template(given: str | os.PathLike[str]) -> str:
    """Jinja text, or the path of a file that holds it."""
    if not isinstance(given, str | os.PathLike) or not (text := os.fspath(given)):
        raise DraftwoodError(f"chat_template is Jinja text or a file's path, not {given!r}.")
    name = "chat_template"
    if not (isinstance(given, str) and re.search(r"\{[{%]", text)):
        name, text = text, re.sub(r"\r\n?", "\n", decode_text(read_bytes(expanded(text)), text))
    if _GO_FIELD.search(text):
        raise DraftwoodError(f"{name} is a Go template, as Ollama uses. Give one in Jinja.")
    if "messages" not in text or text.lstrip().startswith(('{"', "{\n")):
        raise DraftwoodError(f"{name} is no Jinja template that reads `messages`. Give the template's text alone.")
    return text
