"""Notice when a loaded model's weight files are written to."""
