"""Puts the runtime and the API together."""
