import pytest

from axolotl_jax.errors import InputError
from axolotl_jax.eval.learning_curves import collect_curves, list_checkpoint_models, make_curve_figures


def test_curves_order_steps_numerically_and_omit_other_methods():
    f_scores = {"run@1000": 0.9, "run@200": 0.5, "poisson": 0.7}
    scores = [{"test_set": "a", "scenario": "b", "method": name, "f_score": value} for name, value in f_scores.items()]
    assert collect_curves(scores) == {"run": [(200, 0.5), (1000, 0.9)]}
    (figure,) = make_curve_figures(scores)
    assert b">1000<" in figure.image
    assert make_curve_figures(scores[1:]) == []


def test_list_checkpoint_models_names_each_step(tmp_path):
    with pytest.raises(InputError, match="not a work directory"):
        list_checkpoint_models(str(tmp_path))
    for step in (1000, 200):
        (tmp_path / "checkpoints" / str(step)).mkdir(parents=True)
        (tmp_path / "checkpoints" / str(step) / "commit_success.txt").touch()
    assert list_checkpoint_models(f"{tmp_path}/") == [f"{tmp_path}@200", f"{tmp_path}@1000"]
