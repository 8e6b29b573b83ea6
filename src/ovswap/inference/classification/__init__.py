"""Classify texts and images, and find entities, for every dialect."""
