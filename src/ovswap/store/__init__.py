"""Finds, pulls and inspects model folders without loading them."""
