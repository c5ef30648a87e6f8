"""A server that forks after `create_app`, as `gunicorn --preload` does.

Usage: `python prefork_server.py STORE THREADS POLL_SECONDS`.
It reads one command per line from stdin. Each worker has its own loopback port, for tests.
"""

import os
import signal
import socket
import sys
import threading
import time

import uvicorn
from fastapi import FastAPI

from ctrserve import create_app
from ctrserve.service.versions import version_loader


def fork_worker(app):
    """Print the worker's process id and port. It exits through `sys.exit`, as gunicorn's do."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if pid := os.fork():
            print(pid, listener.getsockname()[1], flush=True)
            return
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again after shutdown
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
        sys.exit()


def wait_for_load():
    """Return while the polling thread is loading a version and holds the lock on its copy."""
    is_loading, create_scorer = threading.Event(), version_loader.Scorer

    def create_scorer_slowly(*arguments, **options):
        version_loader.Scorer = create_scorer
        is_loading.set()
        time.sleep(0.5)
        return create_scorer(*arguments, **options)

    version_loader.Scorer = create_scorer_slowly
    print("waiting", flush=True)
    is_loading.wait(60)


def run_commands(store, threads, poll_seconds):
    app = create_app(store, poll_seconds=float(poll_seconds), threads=int(threads))
    outer_app = FastAPI()
    outer_app.mount("/", app)
    for command in map(str.strip, sys.stdin):
        if command == "fork-during-load":
            wait_for_load()
        fork_worker(outer_app if command == "fork-mounted" else app)


if __name__ == "__main__":
    run_commands(*sys.argv[1:])
