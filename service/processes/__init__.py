"""The supervisor, the worker processes and their sockets."""
