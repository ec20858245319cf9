"""Limits on archives, and the recognition of test sets and synthetic meshes."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from axolotl_jax.data_pipeline import archives
from axolotl_jax.data_pipeline.dataset import Dataset, ManifestEntry
from axolotl_jax.data_pipeline.leakage import find_test_objects
from axolotl_jax.data_pipeline.sources import MeshSource, find_mesh_sources

LARGE_CONTENT = bytes(2**20)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNKNOWN_MEMBER_BYTES", 1000)
    monkeypatch.setattr(archives, "MIN_EXTRACTION_LIMIT_BYTES", 10_000)


def unpack_members(directory, suffix, members):
    """Writes an archive of `members`, and returns the names of the extracted files, and the skipped files."""
    path = directory / f"archive{suffix}"
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zip_file:
            for name, content in members.items():
                zip_file.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as tar_file:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar_file.addfile(member, io.BytesIO(content))
    _, skipped = find_mesh_sources(path, directory / "unpacked")
    return {file.name for file in directory.glob("unpacked/*/*")}, skipped


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_large_member_of_unknown_type_is_not_extracted(tmp_path, suffix):
    members = {"a.gltf": b"{}", "buffer": b"0", "texture.png": bytes(2000), "video.dat": LARGE_CONTENT}
    assert unpack_members(tmp_path, suffix, members) == ({"a.gltf", "buffer", "texture.png"}, [])


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_archive_with_excessive_compression_ratio_is_skipped(tmp_path, suffix):
    names, skipped = unpack_members(tmp_path, suffix, {"a.obj": b"v", "b.obj": LARGE_CONTENT})
    assert names == set()
    assert "100 times its size" in skipped[0]["reason"]


def test_zip_without_meshes_is_not_extracted(tmp_path):
    assert unpack_members(tmp_path, ".zip", {"photo.png": LARGE_CONTENT}) == (set(), [])


@pytest.mark.parametrize(
    "name",
    [
        "Toys4k/renders/0a1b",
        "toys4k_blend_files.zip/a.blend",
        "converted/teddy_bear/teddy_bear_007/teddy_bear_007.blend.glb",
        "raw_scans/apple/apple_001/Scan/Scan.obj",
    ],
)
def test_find_test_objects_only_in_mixed_source(name):
    source = MeshSource(name, Path())
    others = [MeshSource(other, Path()) for other in ("ABO/raw/a.glb", "toys/toys4k.glb", "chair/chair_1/mesh.obj")]
    assert find_test_objects([source, *others]).keys() == {name}
    assert find_test_objects([source, MeshSource("widened/tool-000001.ply", Path())]) == {}


def test_stored_validation_split_excludes_synthetic_meshes():
    entries = (ManifestEntry("1", "widened/joined-000001.ply", "validation"), ManifestEntry("2", "a.ply", "validation"))
    assert Dataset(Path(), None, entries).list_usable_entries("validation") == [entries[1]]
