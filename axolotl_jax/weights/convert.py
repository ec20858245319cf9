"""Converts upstream PyTorch checkpoints to a model directory, and a DiT back to upstream's tensor names."""

import hashlib
import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from tqdm import tqdm

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import check_disk_space, check_output_directory, write_file_atomically
from axolotl_jax.weights.hub import (
    EXPECTED_SHA256,
    LICENSE_FILE_PATTERNS,
    RELEASES,
    Release,
    download_release,
    find_release,
)
from axolotl_jax.weights.model_directory import (
    CONFIG_FILE_NAME,
    LICENSE_FILE_NAME,
    MODEL_OUTPUT_TYPE,
    License,
    Weights,
    check_outside_run_state,
    write_weights,
)
from axolotl_jax.weights.torch_converter import WeightConverter
from axolotl_jax.weights.upstream_checkpoints import UpstreamCheckpoint, open_upstream_checkpoint

CONVERSION_NOTICE = "axolotl-jax converted these weights from {name}: it renamed, transposed and stacked the tensors."


def convert_checkpoint(source: str | Path | Release, output_directory: Path, dino: str | Path | None = None) -> Weights:
    """Converts an upstream checkpoint, and writes it as a model directory.

    Args:
        source: A local checkpoint file or directory, or a release to download.
        output_directory: The model directory to write.
        dino: The image encoder for Hunyuan3D-Omni, whose release has none. The default is DINOv2-large.

    Returns:
        The converted weights. Their parameters are `StreamedArray` objects, which are not loaded into memory.
    """
    check_output_directory(output_directory, MODEL_OUTPUT_TYPE, [CONFIG_FILE_NAME, LICENSE_FILE_NAME])
    downloaded_releases: list[Release] = []

    def resolve_source(requested: str | Path | Release) -> Path:
        if not isinstance(requested, Release) and Path(requested).exists():
            return Path(requested)
        release = requested if isinstance(requested, Release) else find_release(str(requested))
        downloaded_releases.append(release)
        return download_release(release)

    source_path = resolve_source(source)
    if source_path.resolve() == output_directory.resolve():
        raise InputError(f"output directory {output_directory} is the source; choose another directory")
    checkpoint = open_upstream_checkpoint(source_path, lambda: resolve_source(dino or RELEASES["dinov2-large"]))
    check_disk_space(output_directory, sum(leaf.nbytes for leaf in jax.tree.leaves(checkpoint.params)))
    provenance = {
        "converted_from": checkpoint.name,
        "revisions": {release.repository: release.revision for release in downloaded_releases},
        "sha256": _hash_and_verify_files(checkpoint.weight_paths, downloaded_releases),
    }
    weights = Weights(checkpoint.config, checkpoint.params, _collect_license(checkpoint), provenance)
    write_weights(output_directory, weights)
    return weights


def write_upstream_dit(path: Path, weights: Weights, dtype: str | None = None) -> None:
    """Writes the DiT of `weights` to the safetensors file `path`, in the layout of upstream's `HunYuanDiTPlain`.

    The tensors are cast to `dtype`, if it is not None.
    """
    if "dit" not in weights.params:
        raise InputError(f"the model has no DiT; its networks are {', '.join(weights.params)}")
    named_tensors = WeightConverter.from_config(weights.config.dit).to_torch(weights.params["dit"])
    tensors = {name: np.ascontiguousarray(tensor, dtype) for name, tensor in named_tensors}
    metadata = {
        "format": "pt",
        "provenance": json.dumps(weights.provenance),
        "licence": weights.license.name,
        "notice": weights.license.notice,
    }
    check_outside_run_state(path)
    with write_file_atomically(path) as temporary_path:
        # safetensors makes the file readable by its owner only, so the default mode is restored afterward.
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, temporary_path, metadata)
        except safetensors.SafetensorError as error:
            raise InputError(f"could not be written: {error}", path=path) from error
        temporary_path.chmod(default_mode)


def _collect_license(checkpoint: UpstreamCheckpoint) -> License:
    """Returns the license of `checkpoint`, with the full text of each license file in its release directory."""
    license_paths = {
        path
        for pattern in LICENSE_FILE_PATTERNS
        for path in checkpoint.release_directory.glob(pattern)
        if path.is_file()
    }
    notices = [CONVERSION_NOTICE.format(name=checkpoint.name)]
    notices += [f"{terms.name}. {terms.summary}" for terms in checkpoint.terms]
    notices += [path.read_text(encoding="utf-8", errors="replace") for path in sorted(license_paths)]
    return License(tuple(terms.name for terms in checkpoint.terms), tuple(notices))


def _hash_and_verify_files(paths: list[Path], downloaded_releases: list[Release]) -> dict[str, str]:
    """Returns the SHA-256 of each of `paths` by `directory/name`, and checks it against `EXPECTED_SHA256`."""
    digests = {}
    for path in tqdm(paths, "Hashing", unit="file"):
        name = "/".join(path.absolute().parts[-2:])
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        for release in downloaded_releases:
            expected_digest = EXPECTED_SHA256.get((release.repository, release.revision, name), digest)
            if digest != expected_digest:
                raise InputError(
                    f"SHA-256 is {digest}, expected {expected_digest}; delete the file and download it again",
                    path=path,
                )
        digests[name] = digest
    return digests
