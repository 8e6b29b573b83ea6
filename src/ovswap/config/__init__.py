"""Turns every configuration format into the same `ModelSpec` and `Policy`."""
