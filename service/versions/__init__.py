"""The loaded versions, synchronized with the store."""
