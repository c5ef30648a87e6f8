"""fp16 and int8 graphs, and their accuracy checks."""
