"""Measures a real server against baselines, in one run on one machine."""
