"""How a model writes its thinking, its answer and its tool calls."""
