"""Inference and fine-tuning with converted models. Their weights are random, so their meshes are arbitrary shapes."""

import json
import shutil
from dataclasses import asdict, replace
from functools import partial

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image
from safetensors.numpy import load_file

import axolotl_jax as ax
from axolotl_jax import configs
from axolotl_jax.apps.demo_mesh import make_demo_mesh, make_front_cameras
from axolotl_jax.cli import main
from axolotl_jax.completion.latents import sample_latents
from axolotl_jax.models.conditioning import drop_conditions, encode_conditions, make_unconditional_context
from axolotl_jax.models.config import ConditionerConfig
from axolotl_jax.models.inputs import Conditions, to_conditions
from axolotl_jax.models.networks import init_generator
from axolotl_jax.rendering import render_mesh
from axolotl_jax.sharding import make_device_mesh, make_state_shardings
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.initialization import init_sharded_params, load_pretrained_weights
from axolotl_jax.weights.convert import convert_checkpoint
from axolotl_jax.weights.model_directory import read_weights

FAST_SAMPLING_ARGS = ("--steps", "3", "--resolution", "16")


def add_batch_axis(tree):
    return jax.tree.map(lambda leaf: leaf[None], tree)


@pytest.fixture(scope="module")
def small_paper_config(hunyuan_directory, reference_directory, tmp_path_factory):
    """The paper's architecture and initialization, at the sizes of the small releases."""
    vecset_directory = tmp_path_factory.mktemp("vecsetx") / "model"
    vecset_weights = convert_checkpoint(reference_directory / "checkpoints" / "VecSetX", vecset_directory)
    vecset_config = replace(vecset_weights.config.conditioner.points, input_points=64)
    hunyuan_config = read_weights(hunyuan_directory).config
    conditioner_config = ConditionerConfig(hunyuan_config.conditioner.images, vecset_config, fusion_width=32)
    return replace(
        configs.load_config(TrainConfig, "tiny"),
        model=replace(hunyuan_config, conditioner=conditioner_config, dtype="float32"),
        autoencoder=str(hunyuan_directory),
        initial_model=str(hunyuan_directory),
        initial_encoders=(str(vecset_directory),),
        steps=2,
    )


@pytest.fixture(scope="module")
def capture_directory(mesh_directory, tmp_path_factory):
    """Two RGB-D views of a box."""
    directory = tmp_path_factory.mktemp("box") / "capture"
    assert main(["observe", str(mesh_directory / "box.glb"), "-o", str(directory), "--views", "2", "--size", "64"]) == 0
    return directory


@pytest.fixture
def complete_with_hunyuan(run_cli, hunyuan_directory, tmp_path):
    """A function that runs `axolotl complete` with the small Hunyuan3D-2.1, and writes `mesh.glb` in `tmp_path`."""
    return partial(run_cli, "complete", "-o", tmp_path / "mesh.glb", "--model", hunyuan_directory, *FAST_SAMPLING_ARGS)


def test_hunyuan_completes_image_to_watertight_mesh(complete_with_hunyuan, image_path, tmp_path):
    assert complete_with_hunyuan(image_path)["notes"] == []
    assert trimesh.load_mesh(tmp_path / "mesh.glb").is_watertight


def test_nano_rejects_image_without_camera(run_cli, image_path, tmp_path):
    assert "each image's camera" in run_cli("complete", image_path, "-o", tmp_path / "mesh.glb", expect_error=True)


def test_hunyuan_reports_unused_inputs(complete_with_hunyuan, capture_directory):
    notes = " ".join(complete_with_hunyuan(capture_directory)["notes"])
    for expected in ("1 of the 2 views", "cameras", "points"):
        assert expected in notes


def test_hunyuan_refinement_and_steering_each_reduce_free_space_violation(complete_with_hunyuan, capture_directory):
    """A random decoder cannot fit the points, but it can be pushed out of the observed free space."""

    def measure_violation(*arguments):
        return complete_with_hunyuan(capture_directory, *arguments)["fit"]["free_space_violation"][0]

    baseline_violation = measure_violation()
    assert measure_violation("--refinement-steps", 20) < baseline_violation - 0.01
    assert measure_violation("--steering-steps", 10) < baseline_violation - 0.01


def test_hunyuan_completes_capture_without_valid_depth(complete_with_hunyuan, capture_directory, tmp_path):
    capture_copy = shutil.copytree(capture_directory, tmp_path / "capture")
    for depth_path in (capture_copy / "depth").iterdir():
        Image.new("I;16", (64, 64)).save(depth_path)
    assert complete_with_hunyuan(capture_copy)["points"] == 0


def test_hunyuan_rejects_input_without_image(complete_with_hunyuan, mesh_directory):
    assert "needs an image" in complete_with_hunyuan(mesh_directory / "box.glb", expect_error=True)


@pytest.fixture
def omni_report(run_cli, omni_directories, tmp_path):
    """The report of converting the small Hunyuan3D-Omni to `model` in `tmp_path`."""
    omni_directory, dino_directory = omni_directories
    return run_cli("convert", omni_directory, "-o", tmp_path / "model", "--dino", dino_directory)


def test_convert_omni_records_license_and_defaults(omni_report, tmp_path):
    assert "Omni" in omni_report["licence"]
    assert "The agreement in full." in (tmp_path / "model" / "LICENCE.txt").read_text()
    config = read_weights(tmp_path / "model").config
    assert config.vae.latent_scale == 1.0079887561230991
    assert config.sampling.guidance == 4.5


def test_omni_requires_points_with_image(run_cli, omni_report, image_path, mesh_directory, tmp_path):
    argv = ("complete", image_path, "-o", tmp_path / "mesh.glb", "--model", omni_report["model"], *FAST_SAMPLING_ARGS)
    assert "needs points" in run_cli(*argv, expect_error=True)
    assert run_cli(*argv, "--points", mesh_directory / "box.glb")["notes"] == []


def test_omni_unconditional_context_keeps_point_tokens(omni_report):
    model = ax.load(omni_report["model"])
    point_count = 7
    conditions = Conditions.make_empty(model.config.conditioner, 1)._replace(point_mask=np.arange(2048) < point_count)
    conditional = jax.jit(partial(encode_conditions, model.config))(model.params, add_batch_axis(conditions))
    context = make_unconditional_context(model.config.conditioner, conditional)
    training_context = drop_conditions(model.config.conditioner, conditional, np.array([True]))
    np.testing.assert_array_equal(training_context.tokens, context.tokens)

    image_token_count = 1 + model.config.conditioner.images.grid_size**2
    signal_token_count = 10
    assert not context.tokens[:, :image_token_count].any()
    assert context.tokens[:, image_token_count:].any(-1).all()
    assert context.mask[:, image_token_count:].sum() == point_count + signal_token_count


@pytest.mark.parametrize("warm_start", [True, False])
def test_initial_model_matches_hunyuan_only_with_warm_start(hunyuan_directory, small_paper_config, rng, warm_start):
    conditioner_config = replace(small_paper_config.model.conditioner, warm_start=warm_start)
    model_config = replace(small_paper_config.model, conditioner=conditioner_config)
    init_fn = partial(init_generator, model_config)
    key = jax.random.key(0)
    shapes = jax.eval_shape(init_fn, key)
    pretrained = load_pretrained_weights(replace(small_paper_config, model=model_config), shapes, None)
    params = init_sharded_params(init_fn, key, pretrained.params, make_state_shardings(shapes, make_device_mesh()))

    cameras = make_front_cameras(64)[:1]
    rendered_views = render_mesh(make_demo_mesh(), cameras, 64)
    observation = ax.Observation.from_renders(rendered_views, cameras, np.zeros((1, 64, 64), bool)).replace(points=None)
    conditions = add_batch_axis(to_conditions(observation, conditioner_config, pad_views=True))
    noise = rng.normal(size=(1, model_config.dit.tokens, model_config.dit.channels))
    hunyuan = ax.load(hunyuan_directory)
    hunyuan_config = replace(hunyuan.config, dtype="float32")
    expected = sample_latents(hunyuan_config, hunyuan.params, conditions.select_first_views(1), noise)
    actual = sample_latents(model_config, params, conditions, noise)
    assert (abs(actual - expected).max() < 1e-4) == warm_start


@pytest.fixture(scope="module")
def train_argv(small_paper_config, mesh_directory, tmp_path_factory):
    """The arguments, except `--workdir`, that train `small_paper_config` on a dataset that Hunyuan's VAE encoded."""
    directory = tmp_path_factory.mktemp("fine_tuning")
    config_path = directory / "config.py"
    config_path.write_text(
        f"from ml_collections import ConfigDict\nget_config = lambda: ConfigDict({asdict(small_paper_config)!r})"
    )
    dataset = str(directory / "dataset")
    assert main(["prepare", str(mesh_directory), "-o", dataset, "--config", str(config_path), "--workers", "0"]) == 0
    return ["train", "--config", str(config_path), "--config.dataset", dataset]


@pytest.fixture(scope="module")
def fine_tuned_run(train_argv, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("fine_tuned_run")
    assert main([*train_argv, "--workdir", str(workdir), "--config.licence=MIT", "--config.validate_every=0"]) == 0
    return workdir


def test_train_rejects_frozen_encoder_without_pretrained_weights(run_cli, train_argv, tmp_path):
    message = run_cli(*train_argv, "--workdir", tmp_path / "run", "--config.initial_encoders=()", expect_error=True)
    assert "has no point_encoder" in message


def test_export_of_fine_tuned_model_inherits_licenses_and_provenance(run_cli, fine_tuned_run, tmp_path):
    license_name = run_cli("export", fine_tuned_run, "-o", tmp_path / "model")["licence"]
    for expected in ("MIT", "Tencent", "VecSetX"):
        assert expected in license_name
    assert "South Korea" in (tmp_path / "model" / "LICENCE.txt").read_text()
    assert "model.fp16.ckpt" in json.dumps(read_weights(tmp_path / "model").provenance["started_from"])


def test_export_of_fine_tuned_dit_uses_upstream_tensor_names(run_cli, fine_tuned_run, get_release_tensors, tmp_path):
    run_cli("export", fine_tuned_run, "-o", tmp_path / "dit.safetensors")
    fine_tuned_tensors = load_file(tmp_path / "dit.safetensors")
    original_tensors = get_release_tensors("model.")
    assert fine_tuned_tensors.keys() == original_tensors.keys()
    max_change = max(abs(fine_tuned_tensors[name] - tensor).max() for name, tensor in original_tensors.items())
    assert 0 < max_change < 0.01


def test_verify_fails_random_weights(release_directory, tmp_path, capsys):
    assert main(["verify", str(release_directory), "-o", str(tmp_path / "output"), *FAST_SAMPLING_ARGS]) == 1
    assert capsys.readouterr().out.endswith("FAIL\n")


def test_verify_passes_trained_weights(run_cli, tmp_path):
    assert run_cli("verify", "nano", "-o", tmp_path / "output")["passed"]
