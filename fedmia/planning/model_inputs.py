"""Converts a table to a pretrained model's inputs: embeddings, token IDs or pixels."""

import hashlib
import io
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedmia.core.arrays import FloatArray
from fedmia.core.errors import InputError, format_list
from fedmia.data.table import MAX_ENCODED_VALUES, Table
from fedmia.models.checkpoint import Checkpoint, resolve_checkpoint
from fedmia.models.pretrained import PretrainedSpec
from fedmia.models.settings import ModelSettings
from fedmia.tasks import create_task
from fedmia.tasks.language_model import compute_text_losses

type _Arrays = dict[str, NDArray[Any]]

# The root mean squared norm of the centered embeddings. The default learning rate and clip suit it.
_EMBEDDING_NORM = 3.0


class ArrayCache(Protocol):
    """Stores the results of a pass of a pretrained model over a table."""

    def load(self, key: str) -> bytes | None:
        """Return the content that was added under `key`, or None."""

    def add(self, key: str, content: bytes) -> None:
        """Retain `content`."""


def get_input_key(settings: ModelSettings) -> Hashable:
    """Return a key that is equal for the models that have the same inputs."""
    if settings.kind != "pretrained":
        return None
    names = ("name", "revision", "is_fine_tuned", "max_tokens", "image_size")
    return tuple(getattr(settings, name) for name in names)


def create_pretrained_spec(
    settings: ModelSettings, table: Table, checkpoint: Checkpoint
) -> PretrainedSpec:
    """Return the specification of `checkpoint` for a `table` of token IDs or pixels."""
    return PretrainedSpec(
        checkpoint,
        settings.trainable,
        table.image_shape or (table.features.shape[1],),
        create_task(table).output_size,
        is_language_model=table.task == "language_model",
        hidden=settings.hidden,
        lora_rank=settings.lora_rank,
        lora_modules=settings.lora_modules,
        image_size=settings.image_size,
    )


class InputEncoder:
    """Runs each pretrained model on each table once.

    Args:
        worker_count: The number of threads that run the model.
        cache: Retains the results between runs.
    """

    def __init__(self, worker_count: int = 1, cache: ArrayCache | None = None) -> None:
        self._worker_count = worker_count
        self._cache = cache
        self._arrays: dict[str, _Arrays] = {}

    def encode_table(self, table: Table, settings: ModelSettings) -> Table:
        """Return `table` with the features that the model of `settings` trains on.

        The result depends on all rows and on no split, so it is independent of membership.

        Raises:
            InputError: The model is unavailable, or does not fit the data or the task.
        """
        _validate_model(table, settings)
        if settings.kind != "pretrained":
            return table
        checkpoint = resolve_checkpoint(str(settings.name), settings.revision)
        table = replace(table, encoder_digest=checkpoint.digest)
        if settings.is_fine_tuned and table.texts is None:
            return replace(table, source_ranges={})
        arrays = self._get_arrays(table, settings, checkpoint)
        if truncated_count := len(arrays.get("prefix_lengths", ())):
            note = (
                f"{truncated_count:,} of {len(table):,} texts are truncated at the model's limit "
                f"or at model.max_tokens={settings.max_tokens}."
            )
            table = replace(table, notes=(*table.notes, note))
        if not settings.is_fine_tuned:
            return _replace_with_embeddings(table, arrays["embeddings"])
        table = _replace_with_tokens(table, arrays["tokens"])
        if table.task != "language_model":
            return table
        texts = list(table.texts or ())
        for index, length in zip(
            arrays["truncated_indices"], arrays["prefix_lengths"], strict=True
        ):
            texts[index] = texts[index][:length]
        return replace(table, real_targets=arrays["losses"], texts=tuple(texts))

    def _get_arrays(self, table: Table, settings: ModelSettings, checkpoint: Checkpoint) -> _Arrays:
        is_language_model = table.task == "language_model"
        inputs = (checkpoint.digest, get_input_key(settings), is_language_model, table.image_shape)
        digest = hashlib.sha256(repr((inputs, table.texts)).encode())
        if table.texts is None:
            digest.update(np.ascontiguousarray(table.features).data)
        key = digest.hexdigest()
        if key in self._arrays:
            return self._arrays[key]
        if self._cache and (content := self._cache.load(key)):
            arrays = dict(np.load(io.BytesIO(content)))
        else:
            arrays = self._compute_arrays(table, settings, checkpoint)
            if self._cache:
                buffer = io.BytesIO()
                np.savez(buffer, allow_pickle=False, **arrays)
                self._cache.add(key, buffer.getvalue())
        return self._arrays.setdefault(key, arrays)

    def _compute_arrays(
        self, table: Table, settings: ModelSettings, checkpoint: Checkpoint
    ) -> _Arrays:
        # These import torch and transformers, which a cached result does not need.
        from fedmia.models.pretrained_module import tokenize_texts
        from fedmia.training.frozen_outputs import compute_frozen_outputs

        is_language_model = table.task == "language_model"
        arrays: _Arrays = {}
        if table.texts is not None:
            if len(table) * settings.max_tokens > MAX_ENCODED_VALUES:
                raise InputError(
                    f"model.max_tokens: {len(table):,} rows of {settings.max_tokens:,} tokens are "
                    f"over the limit of {MAX_ENCODED_VALUES:,}. Decrease it, or set data.max_rows."
                )
            tokens, prefixes = tokenize_texts(
                checkpoint, table.texts, settings.max_tokens, is_language_model=is_language_model
            )
            arrays["truncated_indices"] = np.array([*prefixes])
            arrays["prefix_lengths"] = np.array([*map(len, prefixes.values())])
            table = _replace_with_tokens(table, tokens)
            if settings.is_fine_tuned:
                arrays["tokens"] = tokens
        if is_language_model or not settings.is_fine_tuned:
            model_spec = create_pretrained_spec(settings, table, checkpoint)
            outputs = compute_frozen_outputs(model_spec, table.features, self._worker_count)
            if not np.isfinite(outputs).all():
                raise InputError(f"model.name: '{checkpoint.name}' has non-finite outputs")
            if is_language_model:
                arrays["losses"] = compute_text_losses(outputs).astype(np.float32)
            else:
                arrays["embeddings"] = outputs
        return arrays


def _validate_model(table: Table, settings: ModelSettings) -> None:
    if table.task == "language_model" and not settings.is_fine_tuned:
        raise InputError(
            "model: the task 'language_model' requires a pretrained model, such as model.name = "
            "\"distilbert/distilgpt2\", with model.trainable = 'lora' or 'all'"
        )
    if settings.kind != "pretrained":
        return
    if table.task == "language_model" and settings.hidden:
        raise InputError(f"model.hidden: a language model has no head, got {list(settings.hidden)}")
    if table.texts is None and table.image_shape is None:
        raise InputError(
            "model.kind: 'pretrained' needs text or images, but the data is tabular. Set data.text "
            "to the column of free text."
        )
    other_names = table.feature_names[: -table.word_feature_count or 0]
    if settings.is_fine_tuned and other_names:
        raise InputError(
            f"model.trainable: '{settings.trainable}' reads only data.text, but the table also has "
            f"the features {format_list(other_names, limit=3)}. List their columns in data.drop, "
            f"or use 'head'."
        )


def _replace_with_tokens(table: Table, tokens: FloatArray) -> Table:
    return replace(
        table,
        features=tokens,
        feature_names=tuple(f"(token {index})" for index in range(tokens.shape[1])),
        word_features=table.features,
        word_feature_count=0,
    )


def _replace_with_embeddings(table: Table, embeddings: FloatArray) -> Table:
    """Replace the words or pixels by centered embeddings, and keep any other columns."""
    kept_count = 0 if table.texts is None else len(table.feature_names) - table.word_feature_count
    centered = embeddings - embeddings.mean(axis=0, dtype=np.float64).astype(np.float32)
    mean_squared_norm = np.square(centered).sum(dtype=np.float64) / len(centered)
    centered *= np.float32(_EMBEDDING_NORM / np.sqrt(mean_squared_norm or 1))
    names = (f"(embedding {index})" for index in range(embeddings.shape[1]))
    return replace(
        table,
        features=np.hstack([table.features[:, :kept_count], centered]),
        feature_names=(*table.feature_names[:kept_count], *names),
        source_ranges=table.source_ranges if kept_count else {},
        image_shape=None,
        word_feature_count=0,
    )
