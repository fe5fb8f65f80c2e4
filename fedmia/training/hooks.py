"""The hooks through which a defense changes local training."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.core.user_code import is_user_class

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.preparation import DatasetPreparationContext
    from fedmia.training.step import Step


class SubstituteDataset(NamedTuple):
    """The data that one client trains on instead of its members; the result of `Defense.prepare`.

    Its row count may differ from the member count. The batch size, the number of local steps and
    the client's aggregation weight do not change.

    Attributes:
        features: (rows, features) float32 encoded features, on `context.trainer.device`.
        targets: (rows, classes) float32 class probabilities on that device; each row sums to 1.
    """

    features: Tensor
    targets: Tensor


# In call order. `acts_in_training` ignores a hook that is missing here.
HOOK_NAMES = (
    "dropout",
    "prepare",
    "initial_memory",
    "begin_round",
    "change_batch",
    "change_losses",
    "change_gradient",
    "after_step",
    "end_round",
    "change_update",
)


class Hooks:
    """The training hooks of a `Defense`. A hook has no effect unless it is overridden.

    Call order:

    1. Before a client's first round: `prepare`, `initial_memory`.
    2. At the start of each round: `begin_round`.
    3. In each local step: `change_batch`, the forward pass, `change_losses`, the backward pass,
       record-level clipping and noise, `change_gradient`, the optimizer step, `after_step`.
    4. At the end of each round: `end_round`, `change_update`, client-level clipping and noise.

    One call serves a stack of clients, so the first axis of every tensor is `models`; see `Step`.
    Never reduce over that axis. `prepare`, `initial_memory` and `change_losses` return their
    result. The other hooks work in place and return None; returning a new tensor is an error.
    Autograd is enabled only in `change_losses`. Keep state in `step.round_state` or
    `step.client_state`, not in `self`, which all clients and trials share.

    Under record-level DP:

    - `change_batch` and `change_losses` require `keeps_records_apart = True` on the defense. They
      run on one record of one client at a time, possibly under `torch.func.vmap` and more than
      once. They may not change `step.weights`, `step.client_state`, `step.round_state` or
      `step.record_mask`, nor the attributes, globals or closures of the defense.
    - The other hooks cannot read `step.features`, `step.targets` or `step.record_mask`.
    - `prepare` is rejected.

    Under client-level DP, every hook runs on one client at a time, and the attributes, globals and
    closures of the defense must be the same after a round as before it.

    No hook earns an ε: only `Defense.stage` with `Defense.protect` does.

    Example:
        ```python
        class NoisyTraining(fedmia.Defense):
            kind: str = "noisy_training"
            keeps_records_apart: ClassVar[bool] = True
            noise_std: float = 0.1

            def change_batch(self, step):
                noise = step.normal(step.features.shape[2], by_record=True)
                step.features = step.features + self.noise_std * noise

            def change_update(self, step, sent):
                step.trained = sent + (step.trained - sent).clamp(-0.1, 0.1)
        ```
    """

    @property
    def dropout(self) -> float:
        """The probability, in [0, 1), of dropping a hidden unit in training.

        The built-in MLP applies it to its hidden units, and the built-in CNN to whole channels of
        its convolutions. Among several defenses, the largest rate is used.
        """
        return 0.0

    def prepare(self, context: DatasetPreparationContext) -> list[SubstituteDataset]:
        """Create the data that clients train on instead of their members.

        Called once per client and trial, for a group of clients, before their first round. Only
        one defense of a combination may override it. Record-level DP rejects it.

        Args:
            context: The clients' row indices and random generators, and the encoded table.

        Returns:
            One dataset per entry of `context.jobs`, in that order.
        """
        raise NotImplementedError

    def initial_memory(self, classes: int, rng: np.random.Generator) -> FloatArray:
        """Create one client's private state, which persists across rounds and is never sent.

        Called before the client's first round. Later hooks read and update the state as
        `step.client_state`. Only one defense of a combination may override it.

        Args:
            classes: The number of classes.
            rng: The client's generator; use no other source of random numbers.

        Returns:
            A float32 NumPy vector, of the same length for every client.
        """
        raise NotImplementedError

    def begin_round(self, step: Step) -> None:
        """Initialize `step.round_state`. Called once per round, before the first batch.

        Args:
            step: `step.weights` holds the weights from the server. There is no batch yet, so
                `step.features`, `step.targets` and `step.record_mask` are not set.
        """

    def change_batch(self, step: Step) -> None:
        """Change the batch. Called in each step, before the forward pass and any input transform.

        Assign to `step.features` or `step.targets`, or modify them in place, and return None.
        Under record-level DP, `models` and `records` are 1, the record count may not change, and
        per-record random numbers require `by_record=True`.

        Args:
            step: Holds (models, records, features) `step.features` and (models, classes, records)
                `step.targets`. Entries where `step.record_mask` is 0 are padding.
        """

    def change_losses(self, step: Step, logits: Tensor, losses: Tensor) -> Tensor:
        """Return each record's loss. Called in each step, after the forward pass.

        Use differentiable, out-of-place torch operations. The gradient reaches the weights only
        through `logits`, `losses` and `step.compute_hidden_outputs`; apply a penalty on the weights
        in `change_gradient`. The trainer masks the padding, sums the losses and divides by the
        expected batch size. Under record-level DP, `models` and `records` are 1.

        Args:
            step: Holds the batch, after every `change_batch`.
            logits: The (models, classes, records) outputs. The class axis is 1, not the last.
            losses: The (models, records) cross-entropy, or the result of the previous defense.

        Returns:
            A (models, records) tensor.
        """
        return losses

    def change_gradient(self, step: Step, gradient: Tensor) -> None:
        """Modify `gradient` in place. Called in each step, just before the optimizer step.

        Args:
            step: `step.weights` holds the weights at which `gradient` was computed. Under
                record-level DP, the batch is not available.
            gradient: (models, size), in the layout of `step.weights`. It already includes any
                record-level clipping and noise, and FedProx's proximal term.
        """

    def after_step(self, step: Step) -> None:
        """Read or modify `step.trained` in place. Called after each optimizer step.

        Args:
            step: Holds the updated weights. Under record-level DP, the batch is not available.
        """

    def end_round(self, step: Step) -> None:
        """Read or modify `step.weights` in place. Called once per round, after the last step.

        Args:
            step: Holds all of the round's models again, including those that finished early.
        """

    def change_update(self, step: Step, sent: Tensor) -> None:
        """Change the weights that clients send back, by modifying or assigning `step.trained`.

        Called once per round, after every `end_round` and before client-level clipping and noise.
        The update is `step.trained - sent`; replace it with `step.trained = sent + new_update`.

        Args:
            step: Holds all of the round's models.
            sent: The (models, trained_size) weights that the server sent. Do not modify it.
        """

    def overrides_hook(self, hook: str) -> bool:
        """Return whether this class overrides the hook named `hook`, such as `"prepare"`."""
        return getattr(type(self), hook) is not getattr(Hooks, hook)

    @property
    def acts_in_training(self) -> bool:
        """Whether any training hook is overridden."""
        return any(map(self.overrides_hook, HOOK_NAMES))

    @property
    def uses_batch(self) -> bool:
        """Whether `change_batch` or `change_losses` is overridden."""
        return self.overrides_hook("change_batch") or self.overrides_hook("change_losses")

    @property
    def is_user_defined(self) -> bool:
        """Whether DP must enforce its isolation, which tests establish for the built-in hooks."""
        return is_user_class(type(self))

    @property
    def hook_name(self) -> str:
        """The class name, for error messages."""
        return type(self).__name__
