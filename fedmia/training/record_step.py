"""Runs a user's batch hook on each record in isolation, as record-level DP requires."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from fedmia.core.errors import PrivacyError
from fedmia.core.fingerprint import Fingerprint
from fedmia.core.randomness import get_python_rng_state
from fedmia.core.state_guard import StateGuard
from fedmia.training.hooks import Hooks
from fedmia.training.step import Step

# The `Step` attributes that do not depend on the batch, and that an isolated hook may read.
_SHARED_ATTRIBUTES = (
    *("_trainer", "_jobs", "_step_counts", "_member_counts", "_reserves", "_feature_spans"),
    *("settings", "model_spec", "image_shape", "number"),
)
_RECORD_AXES = {"features": 1, "targets": 2, "logits": 2, "losses": 1}


class _ClippedStep(Step):
    """A step in which every gradient must pass through the per-record clipping."""

    def compute_hidden_outputs(self, features: Tensor) -> list[Tensor]:
        raise PrivacyError(
            "step.compute_hidden_outputs is not available under record-level DP, because its "
            "gradient is not clipped"
        )


class PrivateStep(_ClippedStep):
    """The step under record-level DP, where only the clipped gradient may depend on the batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._looped_hooks: set[tuple[int, int]] = set()

    def __getattr__(self, name: str) -> Any:
        if name in ("features", "targets", "record_mask"):
            raise PrivacyError(
                f"step.{name} is available only in change_batch and change_losses under "
                f"record-level DP, because no noise covers the other hooks"
            )
        return object.__getattribute__(self, name)

    def compute_logit_gradients(self, logits: Tensor) -> Tensor:
        gradients = super().compute_logit_gradients(logits)
        del self.features, self.targets, self.record_mask
        return gradients

    def _apply_change_batch(self, hook: Hooks) -> None:
        if not hook.is_user_defined:
            super()._apply_change_batch(hook)
            return

        def change_record(record: _RecordStep) -> dict[str, Tensor]:
            Step._apply_change_batch(record, hook)
            return {"features": record.features, "targets": record.targets}

        outputs = self._run_isolated(hook, change_record)
        self.features = outputs["features"]
        self.targets = outputs["targets"]

    def _apply_change_losses(self, hook: Hooks, logits: Tensor, losses: Tensor) -> Tensor:
        if not hook.is_user_defined:
            return super()._apply_change_losses(hook, logits, losses)

        def change_loss(record: _RecordStep, **tensors: Tensor) -> dict[str, Tensor]:
            return {"losses": Step._apply_change_losses(record, hook, **tensors)}

        return self._run_isolated(hook, change_loss, logits=logits, losses=losses)["losses"]

    def _get_rng_state(self) -> tuple[object, ...]:
        return get_python_rng_state(), [rng.bit_generator.state for rng in self.rngs]

    def _run_isolated(
        self, hook: Hooks, function: Callable[..., dict[str, Tensor]], **tensors: Tensor
    ) -> dict[str, Tensor]:
        """Run `_map_records`, and verify that the hook stored no state for a later call."""
        guard = StateGuard([hook])
        outputs = self._map_records(hook, function, **tensors)
        guard.require_unchanged()
        return outputs

    def _map_records(
        self, hook: Hooks, function: Callable[..., dict[str, Tensor]], **tensors: Tensor
    ) -> dict[str, Tensor]:
        """Call `function` with batches of one record, and concatenate its outputs."""
        tensors |= {"features": self.features, "targets": self.targets}
        sample_cache: dict[object, Tensor] = {}

        def run_record(index: Tensor) -> dict[str, Tensor]:
            inputs = {
                name: tensor.index_select(_RECORD_AXES[name], index)
                for name, tensor in tensors.items()
            }
            record = _RecordStep(
                self, inputs.pop("features"), inputs.pop("targets"), index, sample_cache
            )
            outputs = function(record, **inputs)
            record.require_unchanged_state(hook)
            for name, output in outputs.items():
                if output.shape[_RECORD_AXES[name]] != 1:
                    raise PrivacyError(f"{hook.hook_name} may not add or remove records under DP")
            return {name: output.squeeze(_RECORD_AXES[name]) for name, output in outputs.items()}

        indices = torch.arange(self.record_mask.shape[1], device=self.record_mask.device)[:, None]
        # This call also fills `sample_cache`, because vmap cannot call a generator.
        rng_state = self._get_rng_state()
        first_outputs = run_record(indices[0])
        key = (id(hook), len(tensors))
        if self._get_rng_state() != rng_state:  # vmap would give all records one sample.
            self._looped_hooks.add(key)
        if key not in self._looped_hooks:
            try:
                outputs = vmap(run_record)(indices)
                return {
                    name: output.movedim(0, _RECORD_AXES[name]) for name, output in outputs.items()
                }
            except RuntimeError:  # The loop raises again if the error is not specific to vmap.
                self._looped_hooks.add(key)
        record_outputs = [first_outputs, *map(run_record, indices[1:])]
        return {
            name: torch.stack([outputs[name] for outputs in record_outputs], _RECORD_AXES[name])
            for name in first_outputs
        }


class _RecordStep(_ClippedStep):
    """A step with a batch of one record, and copies of the state that persists between steps."""

    def __init__(
        self,
        step: Step,
        features: Tensor,
        targets: Tensor,
        index: Tensor,
        sample_cache: dict[object, Tensor],
    ) -> None:
        vars(self).update(
            {name: value for name, value in vars(step).items() if name in _SHARED_ATTRIBUTES}
        )
        self._batch_step = step
        self._index = index
        self._sample_cache = sample_cache
        self._sample_call_count = 0
        self.features = features
        self.targets = targets
        self.record_mask = torch.ones_like(step.record_mask[:, :1])
        self._weights = step.weights.clone()
        self._client_state = None if step.client_state is None else step.client_state.clone()
        self.round_state = deepcopy(step.round_state)
        self._round_state_digest = Fingerprint(self.round_state).digest
        self.rngs = step.rngs

    def __getattr__(self, name: str) -> Any:
        if name in vars(self._batch_step):
            raise PrivacyError(
                f"step.{name} could carry a record past the clipping under record-level DP; "
                f"keep constants in step.round_state"
            )
        return object.__getattribute__(self, name)

    def require_unchanged_state(self, hook: Hooks) -> None:
        """Raise a `PrivacyError` if `hook` modified state that is not clipped."""
        if Fingerprint(self.round_state).digest != self._round_state_digest:
            raise PrivacyError(
                "step.round_state is read-only in change_batch and change_losses under "
                "record-level DP, because it would carry a record past the clipping"
            )
        expected_tensors = {
            "weights": self._batch_step.weights,
            "client_state": self._batch_step.client_state,
            "record_mask": torch.ones_like(self._batch_step.record_mask[:, :1]),
        }
        for name, expected in expected_tensors.items():
            if expected is not None and not torch.equal(
                getattr(self, name).nan_to_num(), expected.nan_to_num()
            ):
                raise PrivacyError(
                    f"{hook.hook_name} changes step.{name} in a hook that reads the batch, which "
                    f"record-level DP cannot cover"
                )

    def _sample_random(self, distribution: str, shape: tuple[int, ...], by_record: bool) -> Tensor:
        """Return what the same call on the whole batch would have returned for this record."""
        self._sample_call_count += 1
        key = (self._sample_call_count, distribution, shape, by_record)
        if key not in self._sample_cache:
            self._sample_cache[key] = self._batch_step._sample_random(
                distribution, shape, by_record
            )
        values = self._sample_cache[key]
        return values.index_select(1, self._index) if by_record else values.clone()
