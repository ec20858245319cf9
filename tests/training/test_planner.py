import re

import pytest

from axolotl_jax import configs
from axolotl_jax.sharding import make_device_mesh
from axolotl_jax.training import gpu_compilation
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import estimate_training_flops
from axolotl_jax.training.planner import parse_devices, plan_training
from axolotl_jax.training.state import get_state_shapes
from axolotl_jax.training.step import trace_train_step


@pytest.mark.parametrize(
    ("config_name", "devices", "expected_device_count", "expected_fits", "expected_mode"),
    [
        ("paper", "a100-80:8", 8, True, "keep_products"),
        ("paper", "b200:8", 8, True, "none"),
        ("paper", "a100-40:1", 1, False, "all"),
        ("adapter", "a100-40", 1, True, "all"),
        ("paper_tpu", "v5p-128", 64, True, "none"),
    ],
)
def test_plan_reports_whether_run_fits(
    run_cli, config_name, devices, expected_device_count, expected_fits, expected_mode
):
    plan = run_cli("plan", "--config", config_name, "--devices", devices)
    assert plan["devices"] == expected_device_count
    assert plan["fits"] == expected_fits
    assert plan["rematerialization"] == expected_mode
    # Adam has two float32 moments for each trainable parameter, and none for frozen ones.
    optimizer_bytes = plan["memory"]["optimiser"] * expected_device_count
    assert optimizer_bytes == pytest.approx(8 * plan["trainable_parameters"], rel=0.05)


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--devices=abacus:2", "a100-40"),
        ("--devices=v5e:64", "batch_size 16"),
        ("--config.fsdp=3", "fsdp=3"),
        ("--config.micro_batch=4", "micro_batch 4"),
        ("--config.tensor=3", "16 heads"),
    ],
)
def test_plan_rejects_invalid_devices_or_mesh(run_cli, argument, expected_message):
    assert expected_message in run_cli("plan", "--config", "paper", argument, expect_error=True)


@pytest.mark.parametrize(("devices", "expected_message"), [("h100:8", "axolotl-jax[cuda]"), ("v4:8", "NVIDIA")])
def test_plan_compile_requires_gpus_and_cuda_plugin(run_cli, monkeypatch, devices, expected_message):
    monkeypatch.setattr(gpu_compilation, "CUDA_PLUGIN_ENTRY_POINT_PREFIX", "absent")
    assert expected_message in run_cli("plan", "--config", "tiny", "--devices", devices, "--compile", expect_error=True)


def test_parse_devices_counts_devices_of_all_tpu_slices():
    _, device_count, slice_count = parse_devices("v5litepod-16:2")
    assert (device_count, slice_count) == (32, 2)


@pytest.mark.slow
def test_planned_memory_matches_xla_memory_analysis(monkeypatch):
    monkeypatch.setenv("AXOLOTL_KERNELS", "plain")
    dit_sizes = {"width": 512, "heads": 4, "depth": 9, "expert_blocks": 2, "tokens": 1024}
    overrides = {f"model.dit.{name}": str(size) for name, size in dit_sizes.items()} | {"model.vae.tokens": "1024"}
    overrides |= {"rematerialization": "keep_products", "model.conditioner.views": "1"}
    config = configs.load_config(TrainConfig, "tiny", overrides)
    compiled = trace_train_step(config, make_device_mesh()).lower().compile({"xla_backend_optimization_level": 0})
    analysis = compiled.memory_analysis()
    expected = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    actual = plan_training(config, *parse_devices("cpu")).memory_per_device
    assert actual == pytest.approx(expected, rel=0.25)


def test_estimated_flops_match_xla_cost_analysis():
    """XLA counts the body of a loop once, so this uses a model whose blocks are unrolled."""
    overrides = {
        "model.dit.width": "256",
        "model.dit.expert_blocks": "0",
        "model.dit.tokens": "256",
        "model.vae.tokens": "256",
    }
    config = configs.load_config(TrainConfig, "tiny", overrides)
    expected = trace_train_step(config, make_device_mesh()).lower().cost_analysis()["flops"]
    actual = estimate_training_flops(config, view_count=6) * config.batch_size
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("config_name", "expected_removed", "expected_added"),
    [
        ("without_points", {"point_encoder", "point_fusion", "view_fusion"}, set()),
        ("without_cameras", {"camera_code"}, {"view_codes"}),
        ("without_mask", set(), set()),
    ],
)
def test_ablation_config_changes_only_its_conditioner_modules(config_name, expected_removed, expected_added):
    paper_config = configs.load_config(TrainConfig, "paper")
    ablation_config = configs.load_config(TrainConfig, config_name)
    paper_modules = set(get_state_shapes(paper_config).params["conditioner"])
    ablation_modules = set(get_state_shapes(ablation_config).params["conditioner"])
    assert paper_modules - ablation_modules == expected_removed
    assert ablation_modules - paper_modules == expected_added
    assert ablation_config.model.conditioner.masking == (config_name != "without_mask")


@pytest.mark.parametrize(
    ("text", "device_kind", "expected_count"), [("b200:8", "NVIDIA B200", 8), ("tpu7x-128:2", "TPU7x", 256)]
)
def test_parse_devices_accepts_recent_accelerators(text, device_kind, expected_count):
    device_spec, device_count, _ = parse_devices(text)
    assert device_count == expected_count
    assert re.search(device_spec.device_kind_pattern, device_kind)
