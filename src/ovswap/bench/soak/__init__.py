"""Many clients and switches at once, while things are broken on purpose."""
