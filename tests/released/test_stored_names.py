"""Checks the Python names that reach stored files against those of commit 1c700bb.

`parameter_shapes.csv` has one row per parameter path and one column per config; an empty cell means that the model has
no such parameter. `stored_fields.json` lists the fields of each class that is serialized by name. If a class moves or
is renamed, update its key. Never remove or change a parameter or a field: existing files would no longer load.
"""

import csv
import dataclasses
import json
import pkgutil
from pathlib import Path

import jax
import pytest
from flax.traverse_util import flatten_dict

from axolotl_jax import configs
from axolotl_jax.models.networks import init_autoencoder, init_generator
from axolotl_jax.training.config import TrainConfig

RELEASED_FIELDS = json.loads(Path(__file__).with_name("stored_fields.json").read_text())


def get_field_names(class_path):
    cls = pkgutil.resolve_name(f"axolotl_jax.{class_path}")
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


@pytest.mark.parametrize("config_name", ["paper", "nano", "tiny"])
def test_parameter_paths_and_shapes_match_release(config_name):
    with Path(__file__).with_name("parameter_shapes.csv").open(newline="") as file:
        expected = {row["path"]: row[config_name] for row in csv.DictReader(file) if row[config_name]}
    model_config = configs.load_config(TrainConfig, config_name).model
    key = jax.random.key(0)
    params = jax.eval_shape(lambda: init_autoencoder(model_config, key) | init_generator(model_config, key))
    actual = {path: "x".join(map(str, leaf.shape)) for path, leaf in flatten_dict(params, sep="/").items()}
    assert actual == expected


@pytest.mark.parametrize("class_path", RELEASED_FIELDS)
def test_stored_class_has_all_released_fields(class_path):
    assert set(get_field_names(class_path)) >= set(RELEASED_FIELDS[class_path])


def test_placement_config_keeps_released_field_order():
    """The key of a cached latent is a hash of these fields' values, in order."""
    class_path = "data_pipeline.augmentation.PlacementConfig"
    expected = RELEASED_FIELDS[class_path]
    assert get_field_names(class_path)[: len(expected)] == expected
