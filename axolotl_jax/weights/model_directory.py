"""The model directory: Orbax parameters, `config.json` and `LICENCE.txt`. It loads on any number of devices."""

import hashlib
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from tqdm import tqdm

from axolotl_jax.arrays import PyTree, count_elements
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.filesystem import check_output_directory, read_versioned_json, write_directory_atomically, write_json
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.parameter_roles import is_cast_for_inference, to_param_path
from axolotl_jax.plugins import CONDITION_ENCODERS
from axolotl_jax.schema import parse_dataclass
from axolotl_jax.weights.model_card import MODEL_CARD_FILE_NAME, format_model_card, is_generated_card
from axolotl_jax.weights.orbax_errors import wrap_write_errors
from axolotl_jax.weights.streaming import StreamedArray, save_streamed_tree, save_tree_single_process

FORMAT_VERSION = 1
MODEL_OUTPUT_TYPE = "model"
CONFIG_FILE_NAME = "config.json"
LICENSE_FILE_NAME = "LICENCE.txt"
RUN_FILE_NAME = "run.json"  # Marks the work directory of a training run.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class License:
    """The license of a model, including those of the models that it derives from. `+` takes the ordered union."""

    names: tuple[str, ...] = ()
    """Names of the licenses that apply."""
    notices: tuple[str, ...] = ()
    """Texts that are distributed with the weights."""

    def __add__(self, other: License) -> License:
        names = tuple(dict.fromkeys(self.names + other.names))
        notices = tuple(dict.fromkeys(self.notices + other.notices))
        return License(names, notices)

    @property
    def name(self) -> str:
        """`names` joined by `AND`, or `unspecified` if there are none."""
        return " AND ".join(self.names) or "unspecified"

    @property
    def notice(self) -> str:
        """The content of `LICENCE.txt`."""
        return "\n\n".join([f"Licence: {self.name}", *self.notices]) + "\n"


@dataclass(frozen=True, eq=False)
class Weights:
    """The content of a model directory.

    Attributes:
        config: The architecture and the default sampling settings.
        params: The parameters of any of `vae`, `conditioner` and `dit`, in their stored dtype.
        license: The license, which is stored under the key `licence`.
        provenance: JSON metadata on how the weights were trained or converted.
    """

    config: ModelConfig
    params: dict[str, PyTree]
    license: License
    provenance: dict[str, Any]

    def extract_autoencoder(self) -> Weights:
        """Returns the VAE alone, with its own provenance."""
        provenance = self.provenance.get("autoencoder", self.provenance)
        return Weights(self.config, {"vae": self.params["vae"]}, self.license, provenance)

    def compute_autoencoder_fingerprint(self) -> str:
        """Returns the SHA-256 of the VAE parameters in float16, which storing them in float16 does not change."""
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(self.params["vae"]):
            digest.update(np.asarray(leaf, np.float16).tobytes())
        return digest.hexdigest()

    def to_inference_params(self) -> dict[str, PyTree]:
        """Returns `params` on the device: the large DiT and VAE kernels in `config.dtype`, and the rest in float32.

        Raises:
            InputError: If the conditioner has a custom encoder that is not registered.
        """
        if "conditioner" in self.params:
            for encoder_name in self.config.conditioner.custom_encoders:
                CONDITION_ENCODERS.get_implementation(encoder_name)

        def transfer_leaf(path: tuple[jax.tree_util.DictKey, ...], leaf: np.ndarray) -> jax.Array:
            if is_cast_for_inference(to_param_path(path), leaf.size):
                return jax.device_put(leaf).astype(self.config.dtype).block_until_ready()
            # Cast on the host, because a cast on the device is compiled once for each shape.
            return jax.device_put(np.asarray(leaf, np.float32))

        return jax.tree.map_with_path(transfer_leaf, self.params)


def is_model_directory(directory: Path) -> bool:
    """Returns whether `directory` contains `config.json` and `params/`."""
    return (directory / CONFIG_FILE_NAME).is_file() and (directory / "params").is_dir()


def read_weights(directory: Path, network: str | None = None) -> Weights:
    """Returns the model in `directory`, with its parameters on the host: all of them, or only those of `network`."""
    metadata = read_versioned_json(directory / CONFIG_FILE_NAME, FORMAT_VERSION)
    listed_paths = check_output_directory(directory, MODEL_OUTPUT_TYPE)
    missing_paths = [path for path in listed_paths if "params" in path.parts and not (directory / path).exists()]
    if missing_paths:
        raise InputError(f"the model is incomplete; missing {min(missing_paths)}", path=directory)
    with wrap_read_errors(directory, "a model"):
        config = parse_dataclass(ModelConfig, metadata["model"])
        model_license = parse_dataclass(License, metadata["licence"])
        return Weights(config, read_param_tree(directory / "params", network), model_license, metadata["provenance"])


def read_param_tree(directory: Path, network: str | None = None) -> PyTree:
    """Returns the Orbax tree in `directory` as NumPy arrays, whatever devices it was saved from.

    If `network` is not None, the result has that top-level key only.
    """
    handler = ocp.PyTreeCheckpointHandler()
    checkpoint_path = epath.Path(str(directory.resolve()))
    tree_metadata = handler.metadata(checkpoint_path).tree
    if network:
        if network not in tree_metadata:
            raise InputError(f"has no {network} parameters; its networks are {', '.join(tree_metadata)}")
        tree_metadata = {network: tree_metadata[network]}
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree_metadata)
    args = ocp.args.PyTreeRestore(tree_metadata, restore_args, partial_restore=True)
    return handler.restore(checkpoint_path, args=args)


def write_weights(path: Path, weights: Weights, dtype: str | None = None) -> None:
    """Atomically writes `weights` and a model card as the model directory `path`. See `write_model_files` for `dtype`.

    A README.md in `path` that was edited, or that another program wrote, is left in place of the card.
    """
    check_outside_run_state(path)
    listed_paths = check_output_directory(path, MODEL_OUTPUT_TYPE)
    card_path = path / MODEL_CARD_FILE_NAME
    has_listed_card = card_path.exists() and Path(MODEL_CARD_FILE_NAME) in listed_paths
    with wrap_write_errors(path), write_directory_atomically(path, MODEL_OUTPUT_TYPE) as temporary_directory:
        write_model_files(temporary_directory, weights, dtype)
        if has_listed_card and not is_generated_card(card_path.read_text(encoding="utf-8", errors="replace")):
            # A listed file is deleted unless the new output has it too.
            card_path.copy_into(temporary_directory)
            logger.warning("Kept %s, which was edited; its license and provenance may be out of date", card_path)
        elif has_listed_card or not card_path.exists():
            param_counts = {network: count_elements(tree) for network, tree in weights.params.items()}
            card = format_model_card(weights.config, param_counts, weights.license.name, weights.provenance)
            (temporary_directory / MODEL_CARD_FILE_NAME).write_text(card, encoding="utf-8")


def check_outside_run_state(path: Path) -> None:
    """Raises `InputError` if the output `path` is a work directory, or is in its autoencoder or checkpoints."""
    resolved_path = path.resolve()
    if (resolved_path / RUN_FILE_NAME).exists():  # A model there would be loaded in place of the run's checkpoints.
        raise InputError("is the work directory of a training run; choose another path", path=path)
    for directory in (resolved_path, *resolved_path.parents):
        if directory.name in ("autoencoder", "checkpoints") and (directory.parent / RUN_FILE_NAME).exists():
            raise InputError(f"is part of the training run in {directory.parent}; choose another path", path=path)


def write_model_files(directory: Path, weights: Weights, dtype: str | None = None) -> None:
    """Writes the files of `weights` directly into `directory`.

    In-memory parameters are cast to `dtype`, if it is not None. `StreamedArray` parameters keep their dtype.
    """
    metadata = {
        "format_version": FORMAT_VERSION,
        "licence": asdict(weights.license),
        "provenance": weights.provenance,
        "model": asdict(weights.config),
    }
    write_json(directory / CONFIG_FILE_NAME, metadata)
    (directory / LICENSE_FILE_NAME).write_text(weights.license.notice, encoding="utf-8")
    params_directory = directory / "params"
    leaves = jax.tree.leaves(weights.params)
    if isinstance(leaves[0], StreamedArray):
        total_bytes = sum(leaf.nbytes for leaf in leaves)
        with tqdm(desc="Converting", total=total_bytes, unit="B", unit_scale=True) as progress_bar:
            save_streamed_tree(params_directory, weights.params, progress_bar)
    else:
        save_tree_single_process(params_directory, jax.tree.map(lambda leaf: np.asarray(leaf, dtype), weights.params))
    # Orbax writes a local absolute path to this file, which a shared model should not disclose.
    (params_directory / "commit_success.txt").write_text("")
