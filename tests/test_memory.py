"""Tests of the memory limits, and of the refusal of a resolution that exceeds them."""

import sys
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import trimesh

import axolotl_jax as ax
from axolotl_jax import memory
from axolotl_jax.errors import InsufficientMemoryError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and prlimit are specific to Linux")


@linux_only
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "5000", "job/memory.current": "3000", "job/memory.stat": "anon 1\ninactive_file 400"}
            | {"job/step/memory.max": "max", "job/step/memory.current": "10", "job/step/memory.stat": "anon 1"},
        ),
        (
            "5:cpu:/other\n4:memory:/docker/hidden",
            {"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "3000"}
            | {"memory/memory.stat": "total_inactive_file 400"},
        ),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_respects_the_limit_of_a_parent_cgroup(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    assert memory.get_available_memory_bytes() == 2400


@linux_only
@pytest.mark.parametrize(("resource_name", "expected"), [("RLIMIT_AS", 300), ("RLIMIT_DATA", 800)])
def test_available_memory_respects_ulimit(monkeypatch, resource_name, expected):
    process = Mock(memory_info=Mock(return_value=Mock(vms=700, data=200)))
    process.rlimit = lambda resource: (1000 if resource == getattr(psutil, resource_name) else psutil.RLIM_INFINITY, 0)
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert memory.get_available_memory_bytes() == expected


def test_resolution_above_available_memory_is_refused(nano_model, monkeypatch, run_cli, mesh_directory, tmp_path):
    monkeypatch.setattr(memory, "get_available_memory_bytes", lambda: 2 * 10**9)
    model = nano_model.with_sampling(resolution=1024)
    vae = model.config.vae
    with pytest.raises(InsufficientMemoryError, match="`resolution` 1024"):
        model.decode(ax.Latents(np.zeros((vae.tokens, vae.channels)), None))
    with pytest.raises(InsufficientMemoryError, match="`resolution` 1024"):
        ax.edit(model, trimesh.creation.box(), box=[0, 0, 0, 1, 1, 1])
    argv = ("complete", mesh_directory / "box.glb", "-o", tmp_path / "out.glb", "--resolution", 1024)
    assert "--resolution 1024 needs about" in run_cli(*argv, expect_error=True)
