import io

import pytest
from PIL import Image

from axolotl_jax.io.path_resolution import AssetResolver


@pytest.mark.parametrize("name", ["Maps\\COLOR.png", "C:\\Users\\me\\maps\\color.png", "-s 1 1 1 maps/color.png"])
def test_asset_resolver_resolves_non_portable_reference(tmp_path, name):
    (tmp_path / "maps").mkdir()
    (tmp_path / "mesh.obj").write_text("#")
    Image.new("RGB", (2, 3)).save(tmp_path / "maps" / "color.png")
    content = AssetResolver(tmp_path / "mesh.obj").get(name)
    assert Image.open(io.BytesIO(content)).size == (2, 3)


def test_asset_resolver_rejects_path_outside_mesh_directory(tmp_path):
    mesh_path = tmp_path / "mesh" / "mesh.gltf"
    mesh_path.parent.mkdir()
    mesh_path.write_text("#")
    (tmp_path / "private.bin").write_text("private")
    for name in ("../private.bin", str(tmp_path / "private.bin")):
        with pytest.raises(FileNotFoundError):
            AssetResolver(mesh_path).get(name)
