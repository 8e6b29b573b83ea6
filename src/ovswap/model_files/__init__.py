"""Read the files of a model that both the front and its workers need."""
