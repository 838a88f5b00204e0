"""Between text and token ids: tokenizers, chat templates, detokenizing, grammars and tool calls."""
