"""Loads a checkpoint with `transformers`, without running its code, and adds `peft` adapters."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from fedmia.core.arrays import FloatArray
from fedmia.core.errors import InputError, format_list
from fedmia.models.checkpoint import Checkpoint
from fedmia.models.pretrained import PretrainedSpec

_LOCAL_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_LORA_SCALE = 2
_PATCH_SIZE = 16
_TEXTS_PER_CALL = 1024
_PROBE_TOLERANCE = 1e-3


class PretrainedModule(nn.Module):
    """A backbone in evaluation mode, and its head unless it is a language model.

    Attributes:
        trainable_parameters: The parameters of the flat weight vector, in order.
        pretrained_tensors: Their values at load time, which binding other weights leaves intact.
    """

    def __init__(self, model_spec: PretrainedSpec, device: str) -> None:
        super().__init__()
        self._model_spec = model_spec
        self.backbone: Any = _load_backbone(model_spec)
        self.backbone.requires_grad_(model_spec.trainable == "all")
        if not model_spec.has_text_input:
            self._read_image_settings()
        width = self._probe_backbone()
        if model_spec.trainable == "lora":
            _add_adapters(self.backbone, model_spec)
        if not model_spec.is_language_model:
            layers: list[nn.Module] = []
            for sizes in pairwise((width, *model_spec.hidden, model_spec.classes)):
                layers += [nn.Linear(*sizes), nn.ReLU()]
            self.head = nn.Sequential(*layers[:-1])
        self.to(device).eval()
        self.trainable_parameters = {
            name: parameter
            for name, parameter in self.named_parameters()
            # The pooler is not used, and many checkpoints lack it.
            if parameter.requires_grad and ".pooler." not in name
        }
        self.pretrained_tensors = {
            name: parameter.data for name, parameter in self.trainable_parameters.items()
        }

    @property
    def image_position_count(self) -> int:
        """The approximate number of patches in an image, as a measure of its cost."""
        return max(1, self._image_size // _PATCH_SIZE) ** 2

    def compute_hidden_states(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (records, positions, width) last hidden states, and the non-padding mask."""
        if self._model_spec.has_text_input:
            mask = features >= 0
            states = self.backbone.base_model(
                input_ids=features.clamp(min=0).long(), attention_mask=mask.long()
            ).last_hidden_state
            return states, mask
        images = nn.functional.interpolate(
            features.reshape(-1, *self._model_spec.input_shape),
            self._image_size,
            mode="bilinear",
            antialias=max(self._model_spec.input_shape[1:]) > self._image_size,
        )
        # Broadcasting also repeats a grayscale image over the model's channels.
        pixels = (images - images.new_tensor(self._mean)) / images.new_tensor(self._deviation)
        states = self.backbone(pixel_values=pixels).last_hidden_state
        states = states.flatten(2).mT if states.dim() == 4 else states
        return states, states.new_ones(states.shape[:2], dtype=torch.bool)

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Return the (records, width) means of the last hidden states, without the padding."""
        states, mask = self.compute_hidden_states(features)
        return states.where(mask[..., None], 0).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def _read_image_settings(self) -> None:
        settings = self._model_spec.checkpoint.read_json("preprocessor_config.json")
        channel_count = getattr(self.backbone.config, "num_channels", 3)
        is_normalized = settings.get("do_normalize", True)
        self._mean, self._deviation = (
            np.resize(settings.get(key, default) if is_normalized else default, channel_count)
            .reshape(-1, 1, 1)
            .tolist()
            for key, default in (("image_mean", 0.0), ("image_std", 1.0))
        )
        size = settings.get("do_center_crop") and settings.get("crop_size")
        size = size or settings.get("size") or 224
        default_size = min(filter(None, size.values())) if isinstance(size, dict) else size
        self._image_size: int = self._model_spec.image_size or int(default_size)

    @torch.no_grad()
    def _probe_backbone(self) -> int:
        """Verify what training assumes of the architecture, and return the embedding width."""
        if not self._model_spec.has_text_input:
            return self.compute_embeddings(torch.rand(1, self._model_spec.features)).shape[1]
        tokens = torch.tensor([[5.0, 6, 7, -1, -1], [5, 6, 7, 8, 9]])
        padded_states, _ = self.compute_hidden_states(tokens)
        states, _ = self.compute_hidden_states(tokens[:1, :3])
        if not _is_close(padded_states[0, :3], states[0]):
            raise ValueError("its outputs depend on the padding")
        if self._model_spec.is_language_model:
            if not _is_close(padded_states[1, :3], states[0]):
                raise ValueError("it is not a causal language model")
            logits = self.backbone(input_ids=tokens[:1, :3].long()).logits
            if not _is_close(self.backbone.get_output_embeddings()(states), logits):
                raise ValueError("its logits are not a linear function of its last hidden states")
        return states.shape[2]


@lru_cache(maxsize=2)
def load_module(model_spec: PretrainedSpec, device: str) -> PretrainedModule:
    """Return the cached module on `device`. Callers share it, so bind weights before using it.

    Raises:
        InputError: The checkpoint cannot be loaded, or does not fit `model_spec`.
    """
    with _report_errors(model_spec.checkpoint), torch.inference_mode(False):
        return PretrainedModule(model_spec, device)


def tokenize_texts(
    checkpoint: Checkpoint, texts: Sequence[str], max_tokens: int, *, is_language_model: bool
) -> tuple[FloatArray, dict[int, str]]:
    """Convert `texts` to token IDs. A text that spells a special token remains plain text.

    Returns:
        The (texts, tokens) float32 IDs, padded with −1, and by index the kept prefix of each
        text that was truncated. For a language model, the first token is the start marker.
    """
    with _report_errors(checkpoint):
        directory = checkpoint.find_directory()
        config = transformers.AutoConfig.from_pretrained(directory, **_LOCAL_OPTIONS)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            directory, split_special_tokens=True, truncation_side="right", **_LOCAL_OPTIONS
        )
        # Without its files, a tokenizer is created with an empty vocabulary and no error.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        markers = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.cls_token_id)
        start_id = next((marker for marker in markers if marker is not None), None)
        if is_language_model and start_id is None:
            raise ValueError("its tokenizer has no token that marks the start or end of a text")
        position_count = getattr(config, "max_position_embeddings", None) or max_tokens
        limit = min(max_tokens, tokenizer.model_max_length, position_count) - is_language_model

        def encode_texts(chunk: Sequence[str], max_length: int) -> Any:
            options = {"add_special_tokens": not is_language_model, "max_length": max_length}
            return tokenizer(list(chunk), truncation=True, **options)["input_ids"]

        tokens = np.full((len(texts), limit + is_language_model), -1, dtype=np.float32)
        # A text without tokens still needs one position.
        tokens[:, 0] = start_id or 0
        truncated_texts = {}
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            chunk = texts[start : start + _TEXTS_PER_CALL]
            for index, ids in enumerate(encode_texts(chunk, limit + 1), start):
                if len(ids) > limit:
                    [ids] = encode_texts([texts[index]], limit)
                    truncated_texts[index] = tokenizer.decode(ids)
                tokens[index, int(is_language_model) :][: len(ids)] = ids
        if tokens.max() >= getattr(config, "vocab_size", np.inf):
            raise ValueError("its tokenizer has more tokens than the model")
    width = max(2, np.count_nonzero(tokens.max(axis=0) >= 0))
    return np.ascontiguousarray(tokens[:, :width]), truncated_texts


@contextmanager
def _report_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence the libraries, keep torch's generator unchanged, and convert their errors."""
    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # Each architecture has its own errors.
        reason = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            reason = "it requires the repository's own code, which fedmia never runs"
        raise InputError(f"model.name: cannot use '{checkpoint.name}': {reason}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def _load_backbone(model_spec: PretrainedSpec) -> Any:
    auto_class: Any = transformers.AutoModel
    if model_spec.is_language_model:
        auto_class = transformers.AutoModelForCausalLM
    backbone, loading_info = auto_class.from_pretrained(
        model_spec.checkpoint.find_directory(),
        use_safetensors=True,
        dtype=torch.float32,
        # These override `config.json`, which could name a kernel to download and run.
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **_LOCAL_OPTIONS,
    )
    expected_input = "input_ids" if model_spec.has_text_input else "pixel_values"
    if backbone.main_input_name != expected_input:
        raise ValueError(f"its input is {backbone.main_input_name}, expected {expected_input}")
    # They would be random, and differ between processes.
    if missing_names := [name for name in loading_info["missing_keys"] if "pooler" not in name]:
        raise ValueError(f"it has no weights for {format_list(sorted(missing_names), limit=3)}")
    for parameter in backbone.parameters():
        # A tensor that is mapped from the file may be unaligned, which halves a product's speed.
        parameter.data = parameter.data.clone()
    backbone.config.use_cache = False
    return backbone.eval()


def _add_adapters(backbone: Any, model_spec: PretrainedSpec) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    def list_layers(*classes: type) -> list[str]:
        return [
            name
            for name, layer in backbone.named_modules()
            if isinstance(layer, classes)
            and layer is not backbone.get_output_embeddings()
            and getattr(layer, "groups", 1) == 1
            and "pooler" not in name
        ]

    # The head does not read the pooler, so an adapter on it would never be trained.
    names = [name for name, _ in backbone.named_modules() if "pooler" not in name]

    def has_layer(suffix: str) -> bool:
        return any(f".{name}".endswith(f".{suffix}") for name in names)

    if unknown_names := [name for name in model_spec.lora_modules if not has_layer(name)]:
        raise InputError(
            f"model.lora_modules: '{model_spec.checkpoint.name}' has no layer named "
            f"{format_list(unknown_names)}"
        )
    known_names = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(backbone.config.model_type)
    target_names = (
        list(model_spec.lora_modules)
        or [*filter(has_layer, known_names or ())]
        or list_layers(nn.Linear, transformers.Conv1D)
        or list_layers(nn.Conv2d)
    )
    rank = model_spec.lora_rank
    config = LoraConfig(r=rank, lora_alpha=_LORA_SCALE * rank, target_modules=target_names)
    inject_adapter_in_model(config, backbone)
    if any(".lora_embedding_" in name for name, _ in backbone.named_parameters()):
        raise InputError("model.lora_modules: an embedding layer cannot have an adapter")


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _PROBE_TOLERANCE * expected.norm())
