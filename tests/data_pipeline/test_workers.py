import operator
import os
import time

import pytest

from axolotl_jax.data_pipeline.workers import ResourceLimits, manage_worker_pool, run_in_subprocess
from axolotl_jax.errors import InputError

ALLOCATE_500_MB = "import time; buffer = b'x' * 500_000_000; time.sleep(60)"


@pytest.mark.parametrize(
    ("call", "limits", "expected_message"),
    [
        ((time.sleep, 60), ResourceLimits(timeout_seconds=0.3), "timeout of 0.3 seconds"),
        ((exec, ALLOCATE_500_MB), ResourceLimits(max_memory_gb=0.3), "memory limit of 0.3 GB"),
        ((os.abort,), ResourceLimits(), "crashed"),
    ],
)
def test_run_in_subprocess_recovers_after_reporting_exceeded_limit(call, limits, expected_message):
    with manage_worker_pool():
        with pytest.raises(InputError, match=expected_message):
            run_in_subprocess(limits, *call)
        assert run_in_subprocess(ResourceLimits(), operator.add, 1, 2) == 3
        worker_pid = run_in_subprocess(ResourceLimits(), os.getpid)
        assert worker_pid != os.getpid()
        assert run_in_subprocess(ResourceLimits(), os.getpid) == worker_pid
