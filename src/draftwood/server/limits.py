"""Fixed limits on a request. The model's context limits a prompt, and a flag limits the queue."""

BODY_BYTES = 16 * 2**20
BODY_SECONDS = 120
JSON_DEPTH = 64
MESSAGES = 10_000  # also the content parts or tool calls of one message
BIASES = 10_000
CHOICES = 128  # of one request: `n` times its prompts
STOP_STRINGS = 64
STOP_LENGTH = 1024
TOP_LOGPROBS = 20
TOOLS = 128
SCHEMA_BYTES = 2**18
