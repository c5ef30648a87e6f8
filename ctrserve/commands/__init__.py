"""One module a command, each with `add_arguments(parser)` and `run_command(options)`.

They import what they need inside `run`, so that `--help` is quick and works without the extras.
"""
