"""Evaluates several methods on one test set, and compares them."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from axolotl_jax.distributed import run_on_primary_host
from axolotl_jax.errors import InputError
from axolotl_jax.eval import comparison, report
from axolotl_jax.eval.baselines import BASELINES
from axolotl_jax.eval.cases import DepthPredictor
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import open_eval_set
from axolotl_jax.eval.learning_curves import list_checkpoint_models
from axolotl_jax.eval.methods import EvalMethod
from axolotl_jax.eval.runner import EvalRunner
from axolotl_jax.filesystem import check_output_directory
from axolotl_jax.weights.registry import resolve_model_directory


class MethodSpec(NamedTuple):
    """A method to evaluate: a model, a key of `BASELINES`, a directory of meshes, or every kept step of a run."""

    method_type: Literal["model", "baseline", "predictions", "run"]
    name: str


class SweepSummaries(NamedTuple):
    """The content of each method's summary.json, and that of their comparison if there are several methods."""

    methods: list[dict[str, Any]]
    comparison: dict[str, Any] | None


def evaluate_methods(
    method_specs: Sequence[MethodSpec],
    test_set_path: Path,
    config: SweepConfig,
    output_directory: Path,
    labels: Path | None = None,
    depth: str | None = None,
    completed_views: Path | None = None,
    allow_replace: bool = False,
) -> SweepSummaries:
    """Runs the sweep `config` for each of `method_specs`. Every method is validated before any is evaluated.

    Args:
        method_specs: The methods. If there are several, each writes a subdirectory and is compared with the first.
        test_set_path: A mesh file, an archive or a directory of them.
        config: The scenarios and the scoring settings.
        output_directory: Receives the report.
        labels: A table of category labels.
        depth: For scenarios with predicted depth: a directory of depth maps, or a depth model.
        completed_views: For single-image models: a directory of inpainted views.
        allow_replace: Whether to discard saved results that have different settings.
    """
    method_specs = list(dict.fromkeys(chain.from_iterable(map(_expand_run, method_specs))))
    _check_method_specs(method_specs, test_set_path)
    if not depth and any(scenario.predicted_depth for scenario in config.scenarios.values()):
        raise InputError("is required, because a scenario has predicted depth", parameter="depth")
    if completed_views and not any(spec.method_type == "model" for spec in method_specs):
        raise InputError("requires a single-image `model`", parameter="completed_views")
    writer_module = report if len(method_specs) == 1 else comparison
    check_output_directory(output_directory, writer_module.OUTPUT_TYPE, writer_module.OUTPUT_FILE_NAMES)
    result_directories = _get_result_directories(output_directory, [spec.name for spec in method_specs])

    summaries = []
    with open_eval_set(test_set_path, labels) as test_set:
        depth_predictor = DepthPredictor.from_source(depth, config, test_set.objects) if depth else None
        # Models are only resolved here, to keep one in memory at a time.
        preloaded_methods = {}
        for spec in method_specs:
            if spec.method_type == "model":
                resolve_model_directory(spec.name)
            elif spec.method_type == "baseline":
                preloaded_methods[spec] = EvalMethod.from_baseline(spec.name, config)
            else:
                preloaded_methods[spec] = EvalMethod.from_predictions(Path(spec.name), config, test_set.objects)
        for spec, directory in zip(method_specs, result_directories, strict=True):
            if spec in preloaded_methods:
                method = preloaded_methods[spec]
            else:
                method = EvalMethod.from_model(spec.name, config, test_set.objects, completed_views)
            summaries.append(EvalRunner(method, test_set, config, depth_predictor, directory).run_sweep(allow_replace))
            del method  # Release these weights before the next model loads.
    if len(method_specs) == 1:
        return SweepSummaries(summaries, None)
    return SweepSummaries(
        summaries, run_on_primary_host(lambda: comparison.compare_results(result_directories, output_directory))
    )


def _expand_run(spec: MethodSpec) -> list[MethodSpec]:
    if spec.method_type != "run":
        return [spec]
    return [MethodSpec("model", name) for name in list_checkpoint_models(spec.name)]


def _check_method_specs(method_specs: Sequence[MethodSpec], test_set_path: Path) -> None:
    for method_type, name in method_specs:
        if method_type == "baseline" and name not in BASELINES:
            raise InputError(f"must be one of {', '.join(BASELINES)}, got {name!r}", parameter="baseline")
        if method_type == "predictions" and Path(name).resolve().is_relative_to(test_set_path.resolve()):
            raise InputError(
                f"{name} is inside {test_set_path}, so its meshes would be read as test objects",
                parameter="predictions",
            )


def _get_result_directories(output_directory: Path, method_names: list[str]) -> list[Path]:
    """Returns `output_directory` for one method, and otherwise a unique subdirectory for each of `method_names`."""
    if len(method_names) == 1:
        return [output_directory]
    basenames = [Path(name).absolute().name for name in method_names]
    has_duplicates = len(set(basenames)) < len(basenames)
    if has_duplicates or {"", ".."} & set(basenames):
        basenames = [f"{number}-{basename}" for number, basename in enumerate(basenames, 1)]
    return [output_directory / basename for basename in basenames]
