"""The `ctrserve` command under `emulate_cuda`. Run it with `python -m`; do not import it."""

from contextlib import ExitStack

from benchmarks.cuda_emulation import emulate_cuda
from ctrserve.cli import main

# At module level, because each spawned process imports the main module again.
_patches = ExitStack()
_patches.enter_context(emulate_cuda())

if __name__ == "__main__":
    raise SystemExit(main())
