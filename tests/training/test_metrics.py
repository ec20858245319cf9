from types import SimpleNamespace

import pytest

from axolotl_jax import configs
from axolotl_jax.training import metrics
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import estimate_training_flops

PEAK_FLOPS = 1e9


@pytest.fixture
def config():
    return configs.load_config(TrainConfig, "tiny")


@pytest.fixture
def clock(monkeypatch):
    """A fake clock for the `metrics` module, which a test advances through `seconds`."""
    fake_time = SimpleNamespace(seconds=100.0, monotonic=lambda: fake_time.seconds)
    monkeypatch.setattr(metrics, "time", fake_time)
    monkeypatch.setattr(metrics, "get_peak_flops", lambda: PEAK_FLOPS)
    return fake_time


def test_flush_metrics_reports_throughput_excluding_pauses(config, clock):
    def load_batches():
        for view_count in (1, 5):
            clock.seconds += 1
            yield view_count

    accumulator = metrics.MetricsAccumulator(config, [])
    for view_count in accumulator.measure_input_wait(load_batches()):
        clock.seconds += 3
        accumulator.add_metrics({"loss": 1.0, "views": view_count})
        with accumulator.pause_timer():
            clock.seconds += 50

    record = accumulator.flush_metrics()
    expected_samples_per_second = 2 * config.batch_size / 8
    expected_mfu = expected_samples_per_second * estimate_training_flops(config, view_count=3) / PEAK_FLOPS
    assert record["samples_per_second"] == pytest.approx(expected_samples_per_second)
    assert record["model_flops_use"] == pytest.approx(expected_mfu)
    assert record["input_wait"] == pytest.approx(2 / 8)


def test_flush_metrics_averages_finite_steps_including_restored_ones(config, clock):
    accumulator = metrics.MetricsAccumulator(config, [{"loss": 1.0}])
    for loss in (float("nan"), 4.0):
        clock.seconds += 1
        accumulator.add_metrics({"loss": loss})

    record = accumulator.flush_metrics()
    assert record["loss"] == 2.5
    assert record["skipped_steps"] == 1
    assert accumulator.fetch_pending_metrics() == []
