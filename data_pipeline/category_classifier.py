"""The scene filter of Appendix B.3: a linear classifier on image embeddings, averaged over an object's views."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int, UInt8
from tqdm import tqdm

from axolotl_jax.arrays import PyTree
from axolotl_jax.data_pipeline.dataset import Dataset, ManifestEntry
from axolotl_jax.data_pipeline.records import Record, decode_views
from axolotl_jax.data_pipeline.staging import StagingArea, compute_cache_key
from axolotl_jax.data_pipeline.tfds_directory import RecordSubset
from axolotl_jax.errors import InputError
from axolotl_jax.perception.embeddings import Embedder

EMBEDDED_VIEW_COUNT = 4
EMBEDDING_BATCH_SIZE = 16  # in objects
HOLDOUT_INTERVAL = 5  # Every fifth labeled object is held out to measure the accuracy.
TRAIN_STEP_COUNT = 2000
TRAIN_BATCH_SIZE = 512
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 1e-2
MAX_OBJECTS_PER_CHUNK = 10_000  # Bounds the size of float32 copies of the embeddings.


def classify_objects(
    dataset: Dataset,
    labels: dict[str, str],
    encoder: str,
    load_embedder: Callable[[str], Embedder],
    file_pattern: str = "*",
) -> tuple[Dataset, float | None]:
    """Assigns a category to each selected object: its label if it has one, and otherwise the predicted class.

    Args:
        dataset: The objects to classify.
        labels: The known categories, by record id.
        encoder: The name of the image encoder.
        load_embedder: Loads `encoder`. It is called only if an embedding is not cached.
        file_pattern: A glob pattern that selects objects by path.

    Returns:
        `(dataset, accuracy)`. `accuracy` is measured on a fifth of the labeled objects, with a classifier that was
        trained without them. It is None if there are too few labeled objects.
    """
    selected = [entry for entry in dataset.entries if fnmatchcase(entry.file, file_pattern)]
    if not selected:
        raise InputError(f"no object's path matches the pattern '{file_pattern}'", path=dataset.directory)
    labeled = sorted((entry for entry in dataset.entries if entry.id in labels), key=lambda entry: entry.id)
    unlabeled = [entry for entry in selected if entry.id not in labels]
    embeddings = _load_or_compute_embeddings(dataset, labeled + unlabeled, encoder, load_embedder)
    labeled_embeddings = embeddings[: len(labeled)]
    unlabeled_embeddings = embeddings[len(labeled) :]
    class_names, targets = np.unique([labels[entry.id] for entry in labeled], return_inverse=True)

    accuracy = _compute_holdout_accuracy(labeled_embeddings, targets, len(class_names))
    classifier = fit_classifier(labeled_embeddings, targets, len(class_names))
    predictions = class_names[predict_classes(classifier, unlabeled_embeddings)]
    categories = {entry.id: labels.get(entry.id, "") for entry in selected}
    categories |= {entry.id: str(prediction) for entry, prediction in zip(unlabeled, predictions, strict=True)}
    entries = tuple(replace(entry, category=categories.get(entry.id, entry.category)) for entry in dataset.entries)
    return replace(dataset, entries=entries), accuracy


def fit_classifier(
    embeddings: Float[np.ndarray, "objects views width"], targets: Int[np.ndarray, " objects"], class_count: int
) -> PyTree:
    """Fits a logistic regression from the `embeddings` of single views to the class indices `targets`.

    Returns:
        The `kernel` and `bias`, and the `mean` and `std` that standardize the input.
    """
    object_count, view_count, width = embeddings.shape
    subsample = embeddings[:: object_count // MAX_OBJECTS_PER_CHUNK + 1].astype(np.float32)
    normalization = {"mean": subsample.mean((0, 1)), "std": subsample.std((0, 1)).mean() + 1e-6}
    optimizer = optax.adamw(optax.cosine_decay_schedule(LEARNING_RATE, TRAIN_STEP_COUNT), weight_decay=WEIGHT_DECAY)

    @jax.jit
    def train_step(
        params: PyTree,
        optimizer_state: PyTree,
        batch_embeddings: Float[jax.Array, "batch width"],
        batch_targets: Int[jax.Array, " batch"],
    ) -> tuple[PyTree, PyTree]:
        def compute_loss(params: PyTree) -> Float[jax.Array, ""]:
            logits = _compute_logits(params | normalization, batch_embeddings)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch_targets).mean()

        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(params), optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    params = {"kernel": jnp.zeros((width, class_count)), "bias": jnp.zeros(class_count)}
    optimizer_state = optimizer.init(params)
    rng = np.random.default_rng(0)
    for _ in range(TRAIN_STEP_COUNT):
        object_indices = rng.integers(object_count, size=TRAIN_BATCH_SIZE)
        view_indices = rng.integers(view_count, size=TRAIN_BATCH_SIZE)
        params, optimizer_state = train_step(
            params, optimizer_state, embeddings[object_indices, view_indices], targets[object_indices]
        )
    return params | normalization


def predict_classes(
    classifier: PyTree, embeddings: Float[np.ndarray, "objects views width"]
) -> Int[np.ndarray, " objects"]:
    """Returns for each object the class to which `classifier` gives the highest mean probability over its views."""
    class_indices = []
    for chunk in np.array_split(embeddings, len(embeddings) // MAX_OBJECTS_PER_CHUNK + 1):
        probabilities = jax.nn.softmax(_compute_logits(classifier, jnp.asarray(chunk)))
        class_indices.append(probabilities.mean(1).argmax(1))
    return np.concatenate(class_indices)


def _compute_logits(
    classifier: PyTree, embeddings: Float[jax.Array, "*views width"]
) -> Float[jax.Array, "*views classes"]:
    standardized = (embeddings - classifier["mean"]) / classifier["std"]
    return standardized @ classifier["kernel"] + classifier["bias"]


def _compute_holdout_accuracy(
    embeddings: Float[np.ndarray, "objects views width"], targets: Int[np.ndarray, " objects"], class_count: int
) -> float | None:
    is_held_out = np.arange(len(targets)) % HOLDOUT_INTERVAL == HOLDOUT_INTERVAL - 1
    if not is_held_out.any():
        return None
    classifier = fit_classifier(embeddings[~is_held_out], targets[~is_held_out], class_count)
    return float((predict_classes(classifier, embeddings[is_held_out]) == targets[is_held_out]).mean())


def _load_or_compute_embeddings(
    dataset: Dataset, entries: Sequence[ManifestEntry], encoder: str, load_embedder: Callable[[str], Embedder]
) -> Float[np.ndarray, "objects views width"]:
    """Returns the embeddings of `entries`.

    They are cached in the dataset directory, so a run after an interruption or with other labels recomputes nothing.
    """
    cache = StagingArea(dataset.directory / "embeddings" / compute_cache_key(encoder))
    missing_keys = {entry.id for entry in entries} - cache.list_keys()
    embedder = None
    for split, keys in dataset.split_keys.items():
        indices = [index for index, key in enumerate(keys) if key in missing_keys]
        if not indices:
            continue
        embedder = embedder or load_embedder(encoder)
        pending_keys = (keys[index] for index in indices)
        records = RecordSubset(dataset.open_records(split), indices)
        views = grain.MapDataset.source(records).map(_decode_orbit_views)
        read_options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)
        batches = views.batch(EMBEDDING_BATCH_SIZE).to_iter_dataset(read_options)
        batch_count = math.ceil(len(indices) / EMBEDDING_BATCH_SIZE)
        for images in tqdm(batches, f"Embedding {split}", batch_count, unit="batch"):
            batch_embeddings = embedder(np.concatenate(images)).astype(np.float16).reshape(len(images), -1)
            for object_embeddings in batch_embeddings:
                cache.write_record(next(pending_keys), object_embeddings.tobytes())
    cached = [np.fromfile(cache.get_record_path(entry.id), np.float16) for entry in entries]
    return np.stack([values.reshape(EMBEDDED_VIEW_COUNT, -1) for values in cached])


def _decode_orbit_views(record: Record) -> UInt8[np.ndarray, "views size size 3"]:
    """Returns the images nearest to evenly spaced azimuths at a low elevation, where recognition is easiest."""
    azimuths = np.arange(EMBEDDED_VIEW_COUNT) * 2 * np.pi / EMBEDDED_VIEW_COUNT + 0.6
    target_directions = np.stack([np.cos(azimuths), np.full(EMBEDDED_VIEW_COUNT, 0.5), np.sin(azimuths)])
    camera_directions = -record["poses"][:, :3, 2]
    return decode_views(record, (camera_directions @ target_directions).argmax(0)).images
