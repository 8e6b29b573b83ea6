"""Tools that measure and test ovswap. Only `ovswap bench` and `ovswap soak` import them."""
