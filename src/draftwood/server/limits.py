"""Fixed limits on what a client can make us hold. The model's context limits a prompt, and a flag the queue."""

BODY_BYTES = 16 * 2**20
BODY_SECONDS = 120
SMALL_BODY_BYTES = 2**16  # larger bodies are parsed and tokenized one at a time
HELD_BODY_BYTES = 2**29  # of all the larger bodies together, until each has been answered
CONNECTIONS = 8192
STALL_SECONDS = 30
SOCKET_BYTES = 2**17  # the kernel's send buffer
UNREAD_TOKENS = 512  # a stream whose reader is further behind is paused
WHOLE_LOGPROBS = 2**19  # entries in an answer that is not streamed, and in the prompts of any request
JSON_DEPTH = 64
JSON_VALUES = 2**21
JSON_OBJECTS = 2**18  # with lists and keys
MESSAGES = 10_000  # also the content parts or tool calls of one message
BIASES = 10_000
CHOICES = 128  # of one request: `n` times its prompts
STOP_STRINGS = 64
STOP_LENGTH = 1024
TOP_LOGPROBS = 20
TOOLS = 128
SCHEMA_BYTES = 2**18
UNKNOWN_FIELDS = 256  # how many different ones are logged
FIELD_NAME_LENGTH = 80
