"""Prompts in and text out, the same for every engine."""
