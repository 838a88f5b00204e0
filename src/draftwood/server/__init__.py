"""The server, with OpenAI's and Anthropic's APIs.

A request's path: `access` checks its key and size, and `parsing` validates it as the body of one of the `routes`, which
translates itself into an `InferenceRequest`. `requests` takes that through the `InputProcessor`, and `engine_client`
queues it. The route's builder turns the `OutputProcessor`'s updates into events, which `wire` sends. `service` runs
these middle steps.
"""
