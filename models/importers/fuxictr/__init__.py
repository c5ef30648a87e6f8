"""Import a FuxiCTR experiment."""
