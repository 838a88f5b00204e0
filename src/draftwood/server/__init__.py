"""The server, with OpenAI's and Anthropic's APIs.

A request's path: `guard` checks its key and size, and `parsing` validates it as one of the `bodies`, which translates
itself into an `InferenceRequest`. `requests` tokenizes that and compiles its grammar, and `engine_client` queues it.
The route's builder turns the engine's updates into events, which `replies` sends. `service` runs these middle steps.
"""
