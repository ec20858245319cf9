"""Resolves a MODEL argument: a bundled model, an upstream release, a local directory or a Hub repository."""

import re
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import OUTPUT_MANIFEST_NAME, get_cache_directory, parse_path
from axolotl_jax.weights.hub import RELEASES, download_snapshot
from axolotl_jax.weights.model_directory import (
    CONFIG_FILE_NAME,
    LICENSE_FILE_NAME,
    Weights,
    is_model_directory,
    read_weights,
)
from axolotl_jax.weights.run_directory import RunDirectory, export_weights, parse_step_selector

PRETRAINED_DIRECTORY = Path(__file__).parent.parent / "pretrained"
HUB_REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
HUB_FILE_PATTERNS = (CONFIG_FILE_NAME, LICENSE_FILE_NAME, OUTPUT_MANIFEST_NAME, "params/*")


def load_weights(model: str | Path, network: str | None = None) -> Weights:
    """Returns all the weights of `model`, or only those of `network`.

    `model` is a model's name, a model directory, a work directory as `RUN`, `RUN@STEP` or `RUN@best`, or a Hub
    repository of an exported model as `OWNER/NAME` or `OWNER/NAME@REVISION`.
    """
    directory, step = _resolve_model(model)
    if step is None:
        return read_weights(directory, network)
    weights = export_weights(directory, step=step)
    return weights if network is None else replace(weights, params={network: weights.params[network]})


def list_model_names() -> list[str]:
    """Returns the names of the bundled models, followed by those of the downloadable releases."""
    bundled_names = sorted(path.parent.name for path in PRETRAINED_DIRECTORY.glob(f"*/{CONFIG_FILE_NAME}"))
    return [*bundled_names, *RELEASES]


def resolve_model_directory(model: str | Path) -> Path:
    """Returns the model directory or work directory of `model`, which is downloaded and converted if necessary."""
    return _resolve_model(model)[0]


def _resolve_model(model: str | Path) -> tuple[Path, int | None]:
    """Returns `(directory, step)`. `step` is None unless `directory` is a work directory.

    A model name takes precedence over a directory of the same name: `./nano` selects the directory.
    """
    if isinstance(model, str) and model in RELEASES:
        return _ensure_release_cached(model), None
    if model in list_model_names():
        return PRETRAINED_DIRECTORY / model, None
    path = parse_path(str(model))
    if is_model_directory(path):
        return path, None
    name, separator, suffix = str(model).rpartition("@")
    if path.exists() or not separator:
        name, suffix = str(model), ""
    run = RunDirectory(parse_path(name))
    if run.run_path.exists():
        return run.directory, run.select_step(parse_step_selector(suffix) if suffix else None)
    # If OWNER is a local directory, this is a mistyped path, which must not be sent to the Hub.
    if isinstance(model, str) and re.fullmatch(HUB_REPOSITORY_PATTERN, name) and not Path(name).parent.exists():
        return download_snapshot(name, suffix or None, HUB_FILE_PATTERNS, [CONFIG_FILE_NAME, "params"]), None
    raise InputError(
        "neither a model directory, as written by `axolotl export` or `axolotl convert`, nor a work directory, "
        f"nor the name of a model ({', '.join(list_model_names())})",
        path=model,
    )


def _ensure_release_cached(name: str) -> Path:
    release = RELEASES[name]
    directory = get_cache_directory() / "models" / f"{name}-{release.revision[:7]}"
    if not is_model_directory(directory):
        from axolotl_jax.weights.convert import convert_checkpoint

        directory.parent.mkdir(parents=True, exist_ok=True)
        # The processes of a cluster may share this cache.
        with FileLock(directory.parent / f".{directory.name}.lock"):
            if not is_model_directory(directory):
                convert_checkpoint(release, directory)
    return directory
