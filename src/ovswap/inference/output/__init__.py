"""From a worker's tokens to a reply: its text, reasoning, tool calls and logprobs."""
