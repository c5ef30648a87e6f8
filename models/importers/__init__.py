"""Convert other libraries' checkpoints to ctrserve networks without executing code from the files."""
