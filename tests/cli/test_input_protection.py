"""No command overwrites a file that its input references, whether or not the command reads that file."""

import json

import numpy as np
import pytest
from PIL import Image

from axolotl_jax.filesystem import write_directory_atomically

TRIANGLE_OBJ = "mtllib a.mtl\nusemtl a\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    """The working directory, with a textured mesh and a capture of two of its three photographs."""
    for name in ("images/0", "images/1", "images/unposed", "depth/0", "depth/1", "mesh/color", "normal"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 6)).save(tmp_path / f"{name}.png")
    frames = [{"file_path": f"images/{index}", "depth_path": f"depth/{index}.png"} for index in range(2)]
    document = {"fl_x": 9, "transform_matrix": np.eye(4).tolist(), "frames": frames}
    (tmp_path / "transforms.json").write_text(json.dumps(document))
    (tmp_path / "mesh/a.obj").write_text(TRIANGLE_OBJ)
    (tmp_path / "mesh/a.mtl").write_text("newmtl a\nmap_Kd Color.png\nmap_Bump -bm 1 ../normal.png\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "inspect . --view 0 -o images/1.png",
        "inspect . --view 0 -o depth/1.png",
        "inspect . -o images/unposed.png",
        "inspect mesh/a.obj -o mesh/color.png",
        "inspect . --points mesh/a.obj -o normal.png",
        "complete mesh/a.obj -o out.glb --picture mesh/color.png",
        "render mesh/a.obj -o normal.png",
        "edit mesh/a.obj --box 0 0 0 1 1 1 -o out.glb --picture normal.png",
    ],
)
def test_command_rejects_referenced_file_as_output(run_cli, input_directory, command):
    argv = command.split()
    expected = (input_directory / argv[-1]).read_bytes()
    assert "is part of the input" in run_cli(*argv, expect_error=True)
    assert (input_directory / argv[-1]).read_bytes() == expected


@pytest.mark.parametrize("command", ["physics", "observe"])
def test_command_rejects_output_directory_whose_previous_output_is_the_input(run_cli, tmp_path, command):
    with write_directory_atomically(tmp_path / "out", "any") as directory:
        (directory / "visual.obj").write_text(TRIANGLE_OBJ)
    message = run_cli(command, tmp_path / "out/visual.obj", "-o", tmp_path / "out", expect_error=True)
    assert "visual.obj: is part of the input" in message
