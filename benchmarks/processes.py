"""Measures the wall time and peak resident memory of a command.

A child process inherits its parent's peak RSS, so this file runs as a small intermediate process.
"""

import os
import subprocess
import sys
import time


def run_axolotl(*argv: object) -> tuple[float, float]:
    """Runs `axolotl` with `argv`. Returns the elapsed seconds, and the peak RSS of its largest process in GB."""
    command = [sys.executable, __file__, sys.executable, "-m", "axolotl_jax", *map(str, argv)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    elapsed_seconds, peak_memory_gb = map(float, process.stdout.split())
    return elapsed_seconds, peak_memory_gb


def main(command: list[str]) -> int:
    """Runs `command` and prints its elapsed seconds and peak RSS in GB. Returns 1 if it failed, and otherwise 0."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    print(time.perf_counter() - start_time, resource_usage.ru_maxrss / 1e6)
    return 1 if wait_status else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
