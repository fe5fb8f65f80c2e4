"""Creates and validates the model specification for a `[model]` section and a table."""

from functools import partial

from fedmia.core.errors import InputError
from fedmia.core.fingerprint import Fingerprint
from fedmia.data.table import Table
from fedmia.defenses.combination import CompositeDefense
from fedmia.federation.shared_layout import create_layout
from fedmia.models.checkpoint import resolve_checkpoint
from fedmia.models.mlp import MAX_PARAMETERS, MlpSpec, ModelSpec
from fedmia.models.pretrained import MAX_TRAINABLE_PARAMETERS, PretrainedSpec
from fedmia.models.settings import ModelSettings
from fedmia.planning.model_inputs import create_pretrained_spec
from fedmia.tasks import create_task


class ModelSpecCache:
    """Builds and validates each module once, however many cells share it."""

    def __init__(self) -> None:
        self._model_specs: dict[object, ModelSpec] = {}
        self._module_errors: dict[object, list[str]] = {}

    def get_spec(
        self,
        settings: ModelSettings,
        table: Table,
        defense: CompositeDefense,
        local_layers: tuple[str, ...] = (),
    ) -> ModelSpec:
        """Return the specification of the model that `settings` describes for `table`.

        Raises:
            InputError: If the model exceeds `MAX_PARAMETERS`, does not fit `table`, or is
                incompatible with the privacy units of `defense`.
        """
        key = (Fingerprint(settings).digest, id(table))
        if key not in self._model_specs:
            self._model_specs[key] = _create_model_spec(settings, table)
        model_spec = self._model_specs[key]
        units = defense.privacy_units
        if settings.factory and not isinstance(model_spec, MlpSpec | PretrainedSpec):
            import torch

            from fedmia.training.forking import call_with_autograd
            from fedmia.training.module_checks import find_module_errors, sample_records

            check_key = (key, units, local_layers)
            if check_key not in self._module_errors:
                records = sample_records(torch.from_numpy(table.features))
                find_errors = partial(find_module_errors, model_spec, records)
                errors = []
                local_names: frozenset[str] = frozenset()
                if local_layers:  # The layout requires a module that can be built.
                    errors = call_with_autograd(partial(find_errors, frozenset()))
                    if not errors:
                        local_names = create_layout(model_spec, local_layers).local_names
                self._module_errors[check_key] = errors or call_with_autograd(
                    partial(find_errors, units, local_names)
                )
            if errors := self._module_errors[check_key]:
                raise InputError(*(f"model.factory: {error}" for error in errors))
        limit = MAX_TRAINABLE_PARAMETERS if settings.is_fine_tuned else MAX_PARAMETERS
        if model_spec.size > limit:
            setting = "factory" if settings.factory else "hidden"
            setting = "trainable" if settings.is_fine_tuned else setting
            raise InputError(
                f"model.{setting}: {model_spec.size:,} weights are over the limit of "
                f"{limit:,}. Use a smaller model."
            )
        return model_spec


def _create_model_spec(settings: ModelSettings, table: Table) -> ModelSpec:
    feature_count = table.features.shape[1]
    output_size = create_task(table).output_size
    if settings.kind == "pretrained" and not table.encoder_digest:
        raise ValueError("a pretrained model requires the result of InputEncoder.encode_table")
    if settings.is_fine_tuned:
        checkpoint = resolve_checkpoint(str(settings.name), settings.revision)
        return create_pretrained_spec(settings, table, checkpoint)
    if settings.kind in ("mlp", "pretrained"):
        return MlpSpec((feature_count, *settings.hidden, output_size))
    if settings.kind == "cnn" and table.image_shape is None:
        raise InputError(
            "model.kind: 'cnn' needs images, but the data is tabular. Use an .npz file or a "
            "built-in image data set, or set model.kind to 'mlp'."
        )
    from fedmia.models.torch_module import TorchModuleSpec  # Imports torch.

    return TorchModuleSpec(settings, table.image_shape or (feature_count,), output_size)
