"""One round of load from wrk."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

import msgspec

from benchmarks.launch import HOST, BenchmarkError, Endpoint, pin_to_core


class Round(msgspec.Struct):
    rate: float  # requests a second
    p50_ms: float
    p99_ms: float
    failures: int


def write_bodies(path: Path, bodies: Iterable[bytes]) -> None:
    path.write_bytes(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))


def run_round(
    endpoint: Endpoint,
    bodies: Path,
    connections: int,
    seconds: int,
    core: int | None,
    threads: int = 1,
) -> Round:
    command = [
        "wrk",
        f"--threads={threads}",
        f"--connections={connections}",
        f"--duration={seconds}s",
    ]
    command += ["--timeout=30s", f"--script={Path(__file__).with_suffix('.lua')}"]
    command += [f"--header={name}: {value}" for name, value in endpoint.headers.items()]
    command += [f"http://{HOST}:{endpoint.port}{endpoint.path}", "--", str(bodies)]
    process = subprocess.run(pin_to_core(core, command), capture_output=True, text=True)
    if process.returncode:
        raise BenchmarkError(f"wrk failed: {process.stderr}")
    result = msgspec.json.decode(process.stdout.splitlines()[-1], type=Round)
    if result.failures or not result.rate:
        raise BenchmarkError(f"requests failed, or got a status other than 2xx:\n{process.stdout}")
    return result
