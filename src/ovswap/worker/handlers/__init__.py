"""Run a user's Python handler around a model."""
