"""The body of each route, and its translation into an `InferenceRequest`."""
