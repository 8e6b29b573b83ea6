"""The engine for classifiers of texts, of tokens and of images."""
