"""Input tables, feature fitting and quality metrics."""
