"""HTML pages, charts and text tables."""
