"""From a request's messages or text to the tokens that a model is given."""
