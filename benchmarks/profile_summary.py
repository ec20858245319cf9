"""Runs a function under the JAX profiler, and prints the operations that took the most time."""

import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

from benchmarks.timing import Workload, format_duration, print_table_header, print_table_row

# The time of these operations includes that of the operations inside them.
CONTROL_FLOW_PATTERN = re.compile(r"(while|cond|conditional|call|closed_call)\b|end: ")
MAX_NAME_LENGTH = 90


def print_profile(function: Workload, row_count: int = 15) -> None:
    """Prints the `row_count` kinds of operation on which one call of the compiled `function` spends the most time."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            jax.block_until_ready(function())
        (path,) = Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    plane_name = "/host:CPU" if jax.default_backend() == "cpu" else f"/device:{jax.default_backend().upper()}:0"
    seconds: Counter[str] = Counter()
    for line in profile.find_plane_with_name(plane_name).lines:
        for event in line.events:
            if "hlo_op" in dict(event.stats) and not CONTROL_FLOW_PATTERN.match(event.name):
                seconds[re.sub(r"([._]\d+|\.clone)+$", "", event.name)[:MAX_NAME_LENGTH]] += event.duration_ns / 1e9
    print_table_header("Operation", "Time", "Share")
    for name, total in seconds.most_common(row_count):
        print_table_row(f"`{name}`", format_duration(total), f"{total / seconds.total():.0%}")
