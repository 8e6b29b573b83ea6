"""The engine for Idefics3 models, such as SmolVLM."""
