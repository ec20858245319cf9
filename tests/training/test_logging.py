"""The metrics that a run writes."""

import numpy as np
import pytest

from axolotl_jax import configs
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import estimate_training_flops
from tests.training.runs import read_jsonl


def test_train_validates_before_first_step(uninterrupted_run):
    assert [record["step"] for record in read_jsonl(uninterrupted_run / "validation.jsonl")] == [0, 6]


def test_train_logs_expert_load_relative_to_uniform(uninterrupted_run):
    record = read_jsonl(uninterrupted_run / "metrics.jsonl")[-1]
    assert record["expert_load_min"] < 1 < record["expert_load_max"]


def test_train_logs_mfu_consistent_with_throughput_and_view_count(uninterrupted_run):
    config = configs.load_config(TrainConfig, "tiny", {"model.dit.depth": "1"})
    records = read_jsonl(uninterrupted_run / "metrics.jsonl")
    assert len({record["views"] for record in records}) > 1
    implied_peak_flops = [
        record["samples_per_second"] * estimate_training_flops(config, record["views"]) / record["model_flops_use"]
        for record in records
    ]
    np.testing.assert_allclose(implied_peak_flops, implied_peak_flops[0], rtol=1e-9)
    assert all(0 < record["input_wait"] < 1 for record in records)


def test_train_writes_every_metric_to_tensorboard(uninterrupted_run):
    metric_names = read_jsonl(uninterrupted_run / "metrics.jsonl")[-1].keys() - {"step"}
    events = b"".join(path.read_bytes() for path in (uninterrupted_run / "tensorboard").iterdir())
    for tag in (*metric_names, "train_objects/f_score", "train_objects/samples"):
        assert tag.encode() in events
    assert b"validation/" not in events  # This dataset holds no object out.


def test_train_logs_learning_rate_of_each_step(uninterrupted_run):
    actual = [record["learning_rate"] for record in read_jsonl(uninterrupted_run / "metrics.jsonl")]
    assert actual == pytest.approx([1.5e-3] + [3e-3] * 5)
