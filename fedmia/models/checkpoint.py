"""Locates a pretrained model's files. Only its configuration and safetensors are downloaded."""

import hashlib
import json
import os
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from fedmia.core.errors import InputError, format_list

_LIBRARIES = ("transformers", "peft", "tokenizers", "torch")
_FILE_PATTERNS = ("*.json", "model*.safetensors", "*.txt", "*.model")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_PREPROCESSOR_FILES = ("tokenizer*", "vocab.*", "*.model", "preprocessor_config.json")
_MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class Checkpoint:
    """One version of a pretrained model."""

    name: str
    """A Hugging Face name or an absolute directory."""
    commit: str | None
    """The Hugging Face commit, or None for a directory."""
    digest: str
    """A hash of the model's version and of the versions of the libraries that run it."""

    def find_directory(self) -> Path:
        """Return the model's directory. A machine that lacks a Hugging Face model downloads it."""
        return Path(self.name) if self.commit is None else _find_snapshot(self.name, self.commit)

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the object in the model's file `file_name`.

        Raises:
            InputError: The file is absent or malformed.
        """
        try:
            return dict(json.loads((self.find_directory() / file_name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"model.name: cannot read {file_name} of '{self.name}': {error}"
            ) from None


def resolve_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Identify the model `name`, and download it unless it is a directory or in the cache.

    Raises:
        InputError: The `pretrained` extra is not installed, or the model is unavailable or unsafe.
    """
    try:
        versions = [*map(version, _LIBRARIES)]
    except PackageNotFoundError as error:
        raise InputError(
            f"model.kind: 'pretrained' requires the package {error.name}; in fedmia's source "
            f"directory, run: pip install '.[pretrained]'"
        ) from None
    directory = Path(name).expanduser()
    if directory.is_dir():
        if revision:
            raise InputError(f"model.revision: must be unset, because '{name}' is a directory")
        name = str(directory.absolute())
        commit = None
    elif directory.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise InputError(f"model.name: the directory '{name}' does not exist")
    else:
        directory = _find_snapshot(name, revision)
        commit = directory.name
    identity = repr((commit or _hash_files(directory), versions))
    checkpoint = Checkpoint(name, commit, hashlib.sha256(identity.encode()).hexdigest())
    _validate_files(checkpoint, directory)
    return checkpoint


def _find_snapshot(name: str, revision: str | None) -> Path:
    """Return the cached snapshot. Only if it is incomplete is the network used."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, snapshot_download

    def download_snapshot(*, local_files_only: bool) -> Path:
        path = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(_FILE_PATTERNS),
            ignore_patterns=["*/*"],
            local_files_only=local_files_only,
        )
        return Path(path)

    try:
        directory = download_snapshot(local_files_only=True)
        required_groups = (("config.json",), _WEIGHT_FILES, _PREPROCESSOR_FILES)
        has_groups = all(_has_any_file(directory, patterns) for patterns in required_groups)
        if has_groups and not _list_unusable_shards(directory):
            return directory
    except (OSError, ValueError):
        pass
    # The settings for some registry proxies have a timeout that overflows the client's `select`.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return download_snapshot(local_files_only=False)
    except Exception as error:  # The HTTP client's errors have no common base class.
        raise InputError(
            f"model.name: '{name}' is not a directory, and cannot be downloaded "
            f"({str(error).strip().partition(chr(10))[0]}). Check the name, or run "
            f"`hf download {name} --local-dir DIRECTORY` on a machine with access, and set "
            f"model.name to that directory."
        ) from None


def _has_any_file(directory: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(directory.glob(pattern)) for pattern in patterns)


def _list_unusable_shards(directory: Path) -> list[str]:
    """Return the files in the weights' index that are absent, elsewhere, or not safetensors."""
    index_path = directory / _WEIGHT_FILES[1]
    if not index_path.exists():
        return []
    try:
        names = {*map(str, json.loads(index_path.read_bytes())["weight_map"].values())}
    except (ValueError, LookupError, TypeError, AttributeError):
        return [index_path.name]
    return sorted(names - {path.name for path in directory.glob("*.safetensors")})


def _hash_files(directory: Path) -> list[tuple[str, str]]:
    digests = []
    patterns = (*_FILE_PATTERNS, "*.safetensors")
    for path in sorted({path for pattern in patterns for path in directory.glob(pattern)}):
        with path.open("rb") as file:
            digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return digests


def _validate_files(checkpoint: Checkpoint, directory: Path) -> None:
    prefix = f"model.name: '{checkpoint.name}'"
    if (directory / "adapter_config.json").exists():
        raise InputError(
            f"{prefix} is a PEFT adapter, which would load another model; save the result of "
            f"merge_and_unload(), and use that directory"
        )
    if not _has_any_file(directory, _WEIGHT_FILES):
        raise InputError(
            f"{prefix} has no model.safetensors, and other formats can run code when loaded. If "
            f"you trust the model, convert it with save_pretrained(), and use that directory."
        )
    if shard_names := _list_unusable_shards(directory):
        raise InputError(
            f"{prefix} needs {format_list(shard_names, limit=3)}; every shard must be a "
            f".safetensors file in the model's own directory"
        )
    config = checkpoint.read_json("config.json")
    # These make `transformers` fetch kernels, or read weights from another file.
    for key in ("quantization_config", "transformers_weights"):
        if config.get(key):
            raise InputError(f"{prefix} sets {key} in config.json, which is not supported")
    if config.get("is_encoder_decoder"):
        raise InputError(f"{prefix} is an encoder-decoder model; use an encoder or a decoder")
