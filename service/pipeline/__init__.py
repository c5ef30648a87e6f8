"""The handling of a scoring request, independent of its transport."""
