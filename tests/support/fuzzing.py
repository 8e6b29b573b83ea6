"""How long the property tests and fuzzers search."""

import os

SCALE = int(os.environ.get("OVSWAP_FUZZ_SCALE", "1"))
"""Multiplies every count of examples. `python run.py test all` sets it to 5."""
