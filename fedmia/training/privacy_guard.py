"""Detects state through which user code could bypass the clipping during a round."""

from fedmia.core.state_guard import StateGuard
from fedmia.core.user_code import is_user_class
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.backends.module.runner import get_runner
from fedmia.training.trainer import Trainer


class PrivacyGuard:
    """Records the state of user code before a round of local training, to compare it afterwards."""

    def __init__(self, trainer: Trainer, *, record_level: bool, client_level: bool) -> None:
        self._trainer = trainer
        self._is_private = record_level or client_level
        # Under record-level DP alone, the other hooks only post-process noised values.
        self._guarded_code: list[object] = [
            hook
            for hook in trainer.hooks
            if hook.is_user_defined and (client_level or (record_level and hook.uses_batch))
        ]
        if (
            client_level
            and trainer.input_transform
            and is_user_class(type(trainer.input_transform))
        ):
            self._guarded_code.append(trainer.input_transform)
        self._state_guard = StateGuard(self._guarded_code, self._hash_module_state)

    @property
    def isolates_clients(self) -> bool:
        """Whether clients must train one at a time, because a hook could reduce over the stack."""
        return bool(self._guarded_code)

    def require_unchanged_state(self) -> None:
        """Raise a `PrivacyError` if user code with access to un-noised data changed its state."""
        self._state_guard.require_unchanged()

    def _hash_module_state(self) -> dict[str, str]:
        model_spec = self._trainer.model_spec
        if (
            self._is_private
            and isinstance(model_spec, TorchModuleSpec)
            and not model_spec.is_stacked
        ):
            runner = get_runner(model_spec, self._trainer.device, "train")
            digests = runner.hash_state(include_federated=False)
            return {f"the model's '{name}'": digest for name, digest in digests.items()}
        return {}
