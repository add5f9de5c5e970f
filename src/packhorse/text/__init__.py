"""Between text and token ids: tokenizers, chat templates, stop strings, reasoning and tool calls."""
