"""`ovswap bench --only device`: a report that the owner of a GPU or NPU can send us."""
