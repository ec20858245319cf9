import shutil

import numpy as np
import pytest
import trimesh

from axolotl_jax.cli import main
from axolotl_jax.data_pipeline import filtering
from axolotl_jax.data_pipeline.category_classifier import fit_classifier, predict_classes
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.latent_cache import LatentCache


@pytest.fixture(scope="module")
def two_class_directory(tmp_path_factory):
    """A dataset of eight towers and eight balls, and a table that labels five of each."""
    directory = tmp_path_factory.mktemp("classes")
    for index in range(8):
        trimesh.creation.box([1, 4 + index / 3, 1]).export(directory / f"tower{index}.stl")
        trimesh.creation.icosphere(2).apply_scale([1, 1 - index / 40, 1]).export(directory / f"ball{index}.stl")
    argv = ["prepare", str(directory), "-o", str(directory / "dataset"), "--config", "tiny", "--workers", "0"]
    assert main(argv) == 0
    rows = [f"{stem}{index},{label}" for index in range(5) for stem, label in (("tower", "Building"), ("ball", "Toy"))]
    (directory / "labels.csv").write_text("\n".join(["file,label", *rows, "unknown,Food"]))
    return directory


@pytest.mark.parametrize("encoder", ["pixels", "facebook/dinov2-small"])
def test_filter_drops_unlabeled_objects_of_dropped_category(
    run_cli, two_class_directory, tmp_path, monkeypatch, encoder
):
    if encoder == "pixels":
        monkeypatch.setattr(filtering, "load_embedder", lambda _: lambda images: images.mean((1, 3)) / 255)
    else:
        pytest.importorskip("transformers", reason="the `photo` extra is not installed")
    directory = shutil.copytree(two_class_directory / "dataset", tmp_path / "dataset")
    argv = ["filter", directory, "--labels", two_class_directory / "labels.csv", "--encoder", encoder]
    assert "expected one of Building, Toy" in run_cli(*argv, "--drop", "Buildings", expect_error=True)
    report = run_cli(*argv, "--drop", "Building")
    assert (report["labelled"], report["kept"], report["accuracy"]) == (10, 8, 1)

    dataset = Dataset.open(directory)
    entries, records = dataset.select_retained("train")
    assert [entry.file for entry in entries] == [f"ball{index}.stl" for index in range(8)]
    assert [record["id"].decode() for record in records] == [entry.id for entry in entries]
    assert len(LatentCache.open(dataset).open_records("train", entries)) == 8

    monkeypatch.setattr(filtering, "load_embedder", None)  # Every embedding is cached by now.
    assert run_cli(*argv, "--only", "*7.stl")["kept"] == 8
    assert run_cli("filter", directory, "--keep", "Building")["kept"] == 16


def test_predict_classes_is_more_accurate_with_four_views_than_one(rng):
    targets = rng.integers(3, size=600)
    view_embeddings = (np.eye(8)[targets][:, None] + rng.normal(size=(600, 4, 8)) * 0.7).astype(np.float16)
    classifier = fit_classifier(view_embeddings[:300], targets[:300], 3)

    def compute_accuracy(view_count):
        return (predict_classes(classifier, view_embeddings[300:, :view_count]) == targets[300:]).mean()

    assert compute_accuracy(4) > 0.9 > compute_accuracy(1)
