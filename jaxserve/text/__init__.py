"""Everything between strings and token ids: tokenizers, chat templates, tool calls, grammars."""
