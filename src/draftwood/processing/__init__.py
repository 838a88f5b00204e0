"""The request pipeline that the library, the commands and the server share.

`input` turns a prompt or a chat into generations, which are the engine's requests with their detokenizers. `run` runs
them, or in the server its engine client does. `output` turns their tokens into text, reasoning and tool calls.
"""
