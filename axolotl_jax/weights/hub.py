"""Upstream releases on the Hugging Face Hub: their pinned revisions, checksums and license terms."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from axolotl_jax.errors import InputError

logger = logging.getLogger(__name__)

LICENSE_FILE_PATTERNS = ("LICENSE*", "License*", "NOTICE*", "Notice*")


class LicenseTerms(NamedTuple):
    """The name of a license, and a summary of its restrictions."""

    name: str
    summary: str


_TENCENT_SUMMARY = (
    "It grants no rights in the European Union, the United Kingdom or South Korea, to the weights or to their outputs. "
    "Neither may be used to improve other AI models, and over a million monthly users need a separate licence. "
    "Converted and fine-tuned weights fall under it too. Read it at https://huggingface.co/"
)
HUNYUAN_TERMS = LicenseTerms("Tencent Hunyuan 3D 2.1 Community License", f"{_TENCENT_SUMMARY}tencent/Hunyuan3D-2.1")
OMNI_TERMS = LicenseTerms("Tencent Hunyuan 3D Omni Community License", f"{_TENCENT_SUMMARY}tencent/Hunyuan3D-Omni")
VECSET_TERMS = LicenseTerms(
    "VecSetX (terms unconfirmed)", "Its code is MIT. For the weights, see https://huggingface.co/Zbalpha/VecSetX"
)
DINO_TERMS = LicenseTerms("Apache-2.0", "DINOv2 is by Meta AI.")


@dataclass(frozen=True)
class Release:
    """One revision of a Hub repository.

    Attributes:
        repository: `OWNER/NAME` on the Hub.
        revision: A commit hash, branch or tag.
        files: Glob patterns of the required files. If empty, every file that matches a known release is downloaded.
        terms: The license terms, or None if they are unknown.
    """

    repository: str
    revision: str
    files: tuple[str, ...]
    terms: LicenseTerms | None


_HUNYUAN_REPOSITORY = "tencent/Hunyuan3D-2.1"
_HUNYUAN_REVISION = "0b94677654c57bb9a6b6845cd7b704ccf551d327"
_DIT_CHECKPOINT = "hunyuan3d-dit-v2-1/model.fp16.ckpt"
_VAE_CHECKPOINT = "hunyuan3d-vae-v2-1/model.fp16.ckpt"
_DIT_FILES = ("hunyuan3d-dit-v2-1/config.yaml", _DIT_CHECKPOINT)
_VAE_FILES = ("hunyuan3d-vae-v2-1/config.yaml", _VAE_CHECKPOINT)
_OMNI_FILES = tuple(
    f"{directory_name}/{file_name}"
    for directory_name in ("model", "vae", "cond_encoder")
    for file_name in ("config.json", "pytorch_model.bin")
)
_VECSET_FILES = ("learnable_vec1024x32_dim1024_depth24_sdf_nb/checkpoint-125.pth",)
_DINO_FILES = ("config.json", "model.safetensors")

# The checksums that are verified after a download, by `(repository, revision, file)`.
EXPECTED_SHA256 = {
    (_HUNYUAN_REPOSITORY, _HUNYUAN_REVISION, _DIT_CHECKPOINT): (
        "6b519fc7242f78e9b5f47ea4d55668fe3d944a2d27332f4ca68d29a6ff603f5e"
    ),
    (_HUNYUAN_REPOSITORY, _HUNYUAN_REVISION, _VAE_CHECKPOINT): (
        "5cbe97f25e6e7abd4bccc80ab07524ec0c86d24118486a9ba49bb5dfb070288a"
    ),
}
RELEASES = {
    "hunyuan3d-2.1": Release(_HUNYUAN_REPOSITORY, _HUNYUAN_REVISION, _DIT_FILES + _VAE_FILES, HUNYUAN_TERMS),
    "hunyuan3d-vae": Release(_HUNYUAN_REPOSITORY, _HUNYUAN_REVISION, _VAE_FILES, HUNYUAN_TERMS),
    "hunyuan3d-omni": Release(
        "tencent/Hunyuan3D-Omni", "70e803bfb4e127d534049d8ab8c8cb511780d485", _OMNI_FILES, OMNI_TERMS
    ),
    "vecsetx": Release("Zbalpha/VecSetX", "5fb84917189d2bee8392404f833f42ca5c067e0b", _VECSET_FILES, VECSET_TERMS),
    "dinov2-large": Release(
        "facebook/dinov2-large", "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c", _DINO_FILES, DINO_TERMS
    ),
    "dinov2-small": Release(
        "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", _DINO_FILES, DINO_TERMS
    ),
}


def find_release(name: str) -> Release:
    """Returns the release `name`: a key of `RELEASES`, the repository of one, or any `OWNER/NAME@REVISION`.

    A repository in the last form may have the file layout of any known release.
    """
    for release_name, release in RELEASES.items():
        if name.lower() in (release_name, release.repository.lower()):
            return release
    repository, _, revision = name.partition("@")
    if not revision:
        raise InputError(
            f"{name}: no such file or directory; expected a path, one of {', '.join(RELEASES)}, or OWNER/NAME@REVISION"
        )
    known_terms = (release.terms for release in RELEASES.values() if release.repository.lower() == repository.lower())
    return Release(repository, revision, (), next(known_terms, None))


def download_release(release: Release) -> Path:
    """Downloads `release` to the Hub's cache, and returns the deepest directory that contains all its `files`.

    Logs the license terms first. An interrupted download is resumed.
    """
    if release.terms:
        logger.warning("%s is under %s. %s", release.repository, release.terms.name, release.terms.summary)
    file_patterns = release.files or {pattern for other in RELEASES.values() for pattern in other.files}
    try:
        snapshot_directory = download_snapshot(
            release.repository, release.revision, [*file_patterns, *LICENSE_FILE_PATTERNS], release.files
        )
    except InputError as error:
        raise InputError(f"{error}. If you have the files, pass their directory to `axolotl convert`") from error
    return snapshot_directory / os.path.commonpath([Path(pattern).parent for pattern in release.files] or [Path()])


def download_snapshot(
    repository: str, revision: str | None, file_patterns: Sequence[str], required_patterns: Sequence[str]
) -> Path:
    """Downloads the files of `repository` that match `file_patterns` to the Hub's cache, and returns their directory.

    Raises:
        InputError: If the download fails, or one of `required_patterns` matches no file.
    """
    import huggingface_hub

    failure = f"could not download {', '.join(required_patterns) or 'its files'}"
    try:
        directory = Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(file_patterns))
        )
    except Exception as error:  # The client raises its own errors, those of its HTTP library, and OSError.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{failure} ({cause})", path=repository) from error
    # Offline, the client returns its cached snapshot even if that is incomplete.
    for pattern in required_patterns:
        if not any(directory.glob(pattern)):
            raise InputError(f"{failure} ({pattern} is missing from the snapshot)", path=repository)
    return directory
