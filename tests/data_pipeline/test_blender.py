import shutil
import subprocess

import numpy as np
import pytest

from axolotl_jax.io.mesh_reader import read_mesh


@pytest.mark.skipif(not shutil.which("blender"), reason="Blender is not installed")
def test_to_glb_converts_blend_and_fbx_to_y_up(run_cli, tmp_path):
    input_directory = tmp_path / "source"
    input_directory.mkdir()
    script = (
        "import bpy; cube = bpy.data.objects['Cube']; cube.scale = 1, 2, 3; cube.modifiers.new('', 'ARRAY');"
        "bpy.ops.export_scene.fbx(filepath='tôwer.FBX', check_existing=False);"
        "bpy.ops.mesh.primitive_plane_add(size=99); bpy.context.object.hide_render = True;"
        f"bpy.ops.wm.save_as_mainfile(filepath={str(input_directory / 'tower.blend')!r})"
    )
    subprocess.run(["blender", "-b", "--factory-startup", "--python-expr", script], cwd=input_directory, check=True)
    (input_directory / "broken.blend").write_text("not a blend file")
    argv = ["to-glb", input_directory, "-o", tmp_path / "glb", "--workers", 0]
    report = run_cli(*argv)
    assert report["converted"] == 2
    assert [skipped["file"] for skipped in report["skipped"]] == ["broken.blend"]
    for name in ("tower.blend.glb", "tôwer.FBX.glb"):
        extents = np.ptp(read_mesh(tmp_path / "glb" / name).triangles, (0, 1))
        np.testing.assert_allclose(extents, [4, 6, 4], atol=1e-4)
    assert run_cli(*argv)["reused"] == 2


def test_to_glb_reports_missing_blender(run_cli, mesh_directory, tmp_path):
    message = run_cli("to-glb", mesh_directory, "-o", tmp_path, "--blender", "no-such-program", expect_error=True)
    assert "install Blender" in message
