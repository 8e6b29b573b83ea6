"""Convert a GGUF file to a folder like that of an export by optimum-intel, without torch."""
