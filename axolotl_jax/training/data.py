"""Opens the dataset of a training run, and checks it against the config."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import grain

from axolotl_jax.data_pipeline.dataset import Dataset, compute_fingerprint
from axolotl_jax.data_pipeline.encode import check_surface_points
from axolotl_jax.data_pipeline.latent_cache import LatentCache
from axolotl_jax.data_pipeline.loader import FieldSampler, FlowSampler, make_sample_dataset
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import parse_path
from axolotl_jax.schema import diff_fields
from axolotl_jax.training.config import RANDOM_AUTOENCODER, TrainConfig
from axolotl_jax.weights.model_directory import Weights, read_weights
from axolotl_jax.weights.random_init import create_random_autoencoder
from axolotl_jax.weights.registry import load_weights


@dataclass(frozen=True)
class TrainingData:
    """A dataset and the sampler of its training split.

    Attributes:
        dataset: The prepared dataset, with all its splits.
        sampler: Produces one training sample from an object index and a random generator.
        autoencoder: The frozen VAE whose latents the flow model learns. None in the autoencoder stage.
        encoder_fingerprint: The hash of the parameters of `autoencoder`.
    """

    dataset: Dataset
    sampler: FieldSampler | FlowSampler
    autoencoder: Weights | None = None
    encoder_fingerprint: str | None = None

    @classmethod
    def from_config(cls, config: TrainConfig) -> TrainingData:
        """Opens `config.dataset` for `config.stage`. Raises `InputError` if it does not match `config.model.vae`."""
        if not config.dataset:
            raise InputError("no dataset: set the config field 'dataset' to a directory written by `axolotl prepare`")
        dataset = Dataset.open(parse_path(config.dataset))
        vae_config = config.model.vae
        entries, records = dataset.select_retained("train")
        if config.stage == "autoencoder":
            check_surface_points(dataset, vae_config.input_points)
            field_sampler = FieldSampler(
                records, dataset.config.placements, vae_config.input_points, config.field_queries
            )
            return cls(dataset, field_sampler)

        if config.cache_latents:
            latent_cache = LatentCache.open(dataset)
            latent_records = latent_cache.open_records("train", entries)
            autoencoder = read_weights(latent_cache.autoencoder_directory)
            autoencoder_name = f"the autoencoder that encoded {dataset.directory}"
            encoder_fingerprint = latent_cache.encoder_fingerprint
        else:
            check_surface_points(dataset, vae_config.input_points)
            latent_records = None
            autoencoder = load_autoencoder(config)
            autoencoder_name = f"autoencoder {config.autoencoder}"
            encoder_fingerprint = autoencoder.compute_autoencoder_fingerprint()
        changed_fields = diff_fields(asdict(autoencoder.config.vae), asdict(vae_config), "model.vae")
        if changed_fields:
            raise InputError(f"{autoencoder_name} differs from this config in {', '.join(changed_fields)}")
        flow_sampler = FlowSampler(
            records,
            latent_records,
            config.regimes,
            config.model.conditioner,
            config.flow_query_count,
            dataset.config.placements,
            vae_config.input_points,
        )
        return cls(dataset, flow_sampler, autoencoder, encoder_fingerprint)

    @property
    def object_count(self) -> int:
        """The number of objects in the training split."""
        return len(self.sampler.records)

    def to_grain_dataset(self, seed: int) -> grain.MapDataset:
        """Returns the endless, unbatched stream of samples that a run with this `seed` trains on, in its order."""
        return make_sample_dataset(self.sampler, self.object_count, seed)

    @property
    def identity(self) -> dict[str, Any]:
        """The fingerprints that are stored in `run.json`. A run resumes on any data with an equal identity."""
        identity = {"dataset": compute_fingerprint(self.dataset.retained_entries), "object_count": self.object_count}
        if self.encoder_fingerprint:
            identity["encoder"] = self.encoder_fingerprint
        return identity


def load_autoencoder(config: TrainConfig) -> Weights:
    """Returns the VAE that `config.autoencoder` names."""
    if not config.autoencoder:
        raise InputError("cache_latents=False requires `autoencoder`, the model whose VAE encodes the training shapes")
    if config.autoencoder == RANDOM_AUTOENCODER:
        return create_random_autoencoder(config.model)
    return load_weights(config.autoencoder, "vae").extract_autoencoder()


def check_prepare_overrides(config: TrainConfig, overridden_names: Iterable[str]) -> None:
    """Raises `InputError` if an overridden `prepare` field differs from the dataset's, as training would ignore it."""
    prefixes = tuple(f"{name}." for name in overridden_names if name.partition(".")[0] == "prepare")
    if not (prefixes and config.dataset):
        return
    dataset = Dataset.open(parse_path(config.dataset))
    differing_names = diff_fields(asdict(dataset.config), asdict(config.prepare), "prepare")
    ignored_names = [name for name in differing_names if f"{name}.".startswith(prefixes)]
    if ignored_names:
        raise InputError(
            f"was prepared with another {', '.join(ignored_names)}; pass that override to `axolotl prepare` instead",
            path=config.dataset,
        )
