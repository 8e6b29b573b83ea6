"""Import a blob so that an integrated GPU reads its weights from the file, where that pays."""
