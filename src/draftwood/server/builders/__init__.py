"""Each route's response, built from the engine's updates."""

from typing import Any

from draftwood.server.bodies.chat import ChatRequest
from draftwood.server.bodies.completions import CompletionRequest
from draftwood.server.bodies.generation import GenerationRequest
from draftwood.server.bodies.messages import MessagesRequest
from draftwood.server.bodies.responses import ResponsesRequest
from draftwood.server.builders.base import Builder
from draftwood.server.builders.chat import ChatBuilder
from draftwood.server.builders.completions import CompletionBuilder
from draftwood.server.builders.messages import MessagesBuilder
from draftwood.server.builders.responses import ResponsesBuilder

BUILDERS: dict[type[GenerationRequest], type[Builder[Any]]] = {
    ChatRequest: ChatBuilder,
    CompletionRequest: CompletionBuilder,
    ResponsesRequest: ResponsesBuilder,
    MessagesRequest: MessagesBuilder,
}
