"""Split a model's output into reasoning, text and tool calls, as it arrives."""
