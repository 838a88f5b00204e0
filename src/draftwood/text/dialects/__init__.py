"""The ways in which models write tool calls, and how to tell which one a chat template uses."""
