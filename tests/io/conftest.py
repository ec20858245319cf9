import os
import re
import struct
import time
import tracemalloc

import numpy as np
import pytest

import axolotl_jax as ax
from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.errors import InputError
from axolotl_jax.eval.protocol import Scenario, render_observation
from axolotl_jax.geometry import Frame
from axolotl_jax.mesh.textured_mesh import TexturedMesh

CASE_COUNT = int(os.environ.get("AXOLOTL_FUZZ_CASES", "60"))
MAX_CPU_SECONDS = 5
MAX_PEAK_BYTES = 100e6
EXTREME_TOKENS = (
    b"0",
    b"-1",
    b"7",
    b"30000000",
    b"4294967295",
    b"9" * 30,
    b"1e308",
    b"NaN",
    b"null",
    b'"a"',
    b"[]",
    b"",
)
NUMBER_PATTERN = re.compile(rb"-?\d[\d.]*")


@pytest.fixture(scope="session")
def observation():
    """Three views of an object with no axis-aligned symmetry, cropped to be non-square and off-center."""
    rotated_frame = Frame(rotation=np.array([[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]]))
    mesh = make_demo_mesh()
    mesh = TexturedMesh(rotated_frame.to_model(mesh.triangles), mesh.colors, mesh.uvs, mesh.texture_indices)
    uncropped = render_observation(np.random.default_rng(1), mesh, Scenario(3, 0, true_frame=False), 256)[0]
    crop = np.s_[:, 24:-10, 6:]
    cameras = uncropped.cameras.replace(intrinsics=uncropped.cameras.intrinsics - [0, 0, 6, 24])
    cropped = ax.Observation(uncropped.images[crop], uncropped.labels[crop], cameras)
    return cropped.replace_depths(uncropped.depths[crop])


def alter_content(rng, content):
    """Returns `content` truncated, or with a number, a few bytes or a binary count replaced."""
    offset = int(rng.integers(len(content)))
    numbers = list(NUMBER_PATTERN.finditer(content))
    match rng.integers(5):
        case 0:
            return content[:offset]
        case 1 | 2 if numbers:
            number = numbers[rng.integers(len(numbers))]
            token = EXTREME_TOKENS[rng.integers(len(EXTREME_TOKENS))]
            return content[: number.start()] + token + content[number.end() :]
        case 3:
            return content[:offset] + struct.pack("<I", rng.choice([2**31 - 1, 2**28, 0])) + content[offset + 4 :]
        case _:
            return content[:offset] + rng.bytes(1) + content[offset + 1 :]


def check_alterations(content, write_content, read_file):
    write_content(content)
    read_file()
    rng = np.random.default_rng(0)
    rejected_count = 0
    tracemalloc.start()
    try:
        for _ in range(CASE_COUNT):
            altered = alter_content(rng, content)
            write_content(altered)
            start_seconds = time.process_time()
            try:
                with np.errstate(all="ignore"):
                    read_file()
            except InputError:
                rejected_count += 1
            except Exception as error:
                error.add_note(f"The altered content is {altered!r}")
                raise
            assert time.process_time() - start_seconds < MAX_CPU_SECONDS, altered
            assert tracemalloc.get_traced_memory()[1] < MAX_PEAK_BYTES, altered
    finally:
        tracemalloc.stop()
    write_content(content)
    assert rejected_count > CASE_COUNT / 10


@pytest.fixture
def assert_alterations_are_handled():
    """A function that asserts that seeded alterations of a file give data or an `InputError`, within the limits."""
    return check_alterations
