"""Runs one model in a process of its own. Started by the front, never imported by it."""
