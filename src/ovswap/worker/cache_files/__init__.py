"""What a worker writes to the cache folders."""
