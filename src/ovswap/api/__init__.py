"""One module per dialect, translating wire formats to jobs and events back."""
