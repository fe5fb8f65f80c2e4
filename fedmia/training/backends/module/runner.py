"""Runs a user's `nn.Module` on a flat weight vector, on a batch or on each record in isolation."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedmia.core.fingerprint import Fingerprint
from fedmia.core.randomness import get_python_rng_state, seed_python_rngs
from fedmia.models.torch_module import TorchModuleSpec, get_tensors
from fedmia.training.device import fork_rng

warnings.filterwarnings("ignore", "There is a performance drop")

Mode = Literal["train", "eval"]
RecordBackward = Callable[[Tensor], list[Tensor]]
"""Maps (records, classes) logit gradients to a (records, size) gradient for each parameter."""

_HOOK_TABLES = frozenset({"_forward_hooks", "_forward_pre_hooks"})
_BASE_ATTRIBUTES = frozenset(vars(nn.Module())) - _HOOK_TABLES


class ModuleRunner:
    """A module whose federated tensors are views of a weight vector, so that clients can share it.

    Attributes:
        module: The user's module.
        mode: Whether `module` is in training or evaluation mode.
        parameters: The trainable parameters by name, in vector order.
    """

    def __init__(self, model_spec: TorchModuleSpec, device: torch.device, mode: Mode) -> None:
        self._model_spec = model_spec
        self._device = device
        self.mode = mode
        self.module = model_spec.build_module().to(device).train(mode == "train")
        tensors = get_tensors(self.module)
        self._tensors = {name: tensors[name] for name in model_spec.federated_names}
        self.parameters = {
            name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad
        }
        self._views = [tensor.data for tensor in self._tensors.values()]

    def split_vector(self, vector: Tensor) -> list[Tensor]:
        """Return a view of (size,) `vector` for each federated tensor, in that tensor's shape."""
        tensors = self._tensors.values()
        chunks = torch.split(vector, [tensor.numel() for tensor in tensors])
        return [chunk.view_as(tensor) for chunk, tensor in zip(chunks, tensors, strict=True)]

    def bind_weights(self, vector: Tensor) -> None:
        """Make the module read and write `vector`, with no state from an earlier client."""
        self._views = self.split_vector(vector)
        for tensor, view in zip(self._tensors.values(), self._views, strict=True):
            tensor.data = view
        for name, counter in self.module.named_buffers():
            if name.endswith("num_batches_tracked"):
                counter.zero_()

    def forward_batch(self, features: Tensor) -> Tensor:
        """Return (records, classes) logits for (records, features) features."""
        logits = self._compute_logits(self.module, features)
        for (name, tensor), view in zip(self._tensors.items(), self._views, strict=True):
            # `self.mean = ...` and `self.weight.data = ...` detach a tensor from the vector.
            path, _, attribute = name.rpartition(".")
            layer = self.module.get_submodule(path)
            current_tensor = getattr(layer, attribute)
            if current_tensor.data_ptr() != view.data_ptr():
                view.copy_(current_tensor.detach())
                tensor.data = view
                setattr(layer, attribute, tensor)
        return logits

    def forward_records(self, features: Tensor) -> tuple[Tensor, RecordBackward]:
        """Run each record as a separate batch, so that none can affect another's gradient.

        Returns:
            The (records, classes) logits, and the function that computes per-record gradients.
        """
        if _is_vectorizable(self._model_spec, self._device, self.mode):
            return self._forward_with_vmap(features)
        return self._forward_in_loop(features)

    def hash_state(self, *, include_federated: bool) -> dict[str, str]:
        """Return a digest of each parameter, buffer, Python attribute and layer class, by name."""
        state: dict[str, object] = {}
        for path, layer in self.module.named_modules():
            is_torch_layer = type(layer).__module__.startswith("torch.")
            state[f"class {type(layer).__qualname__}"] = type(layer)
            for name, value in vars(layer).items():
                # Hooks are keyed by a global counter, which differs between two builds.
                is_hook_table = name in _HOOK_TABLES
                is_internal = is_torch_layer and name.startswith("_") and not is_hook_table
                # `weight_norm` and pruning recompute `weight` from parameters before each call.
                is_derived = is_torch_layer and any(
                    hasattr(layer, name + suffix) for suffix in ("_g", "_orig")
                )
                if name not in _BASE_ATTRIBUTES and not is_internal and not is_derived:
                    state[f"{path}.{name}".lstrip(".")] = (
                        list(value.values()) if is_hook_table else value
                    )
        # An attribute may refer to a layer or a weight, which have separate entries.
        ignored = (*self.module.modules(), *self._tensors.values())
        tensors = get_tensors(self.module)
        state |= {
            name: tensor.detach()
            for name, tensor in tensors.items()
            # `bind_weights` resets the counters, so they carry nothing between clients.
            if (include_federated or name not in self._tensors)
            and not name.endswith("num_batches_tracked")
        }
        return {
            name: Fingerprint(value, ignored=ignored, hash_files=False).digest
            for name, value in state.items()
        }

    def _compute_logits(self, module: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        # A copy, because the first layer may work in place.
        outputs = module(features.reshape(-1, *self._model_spec.input_shape).clone())
        if self._model_spec.classes == 1 and outputs.numel() == len(features):
            return outputs.reshape(-1, 1)
        if self._model_spec.classes == 2 and outputs.numel() == len(features):
            # softmax(0, z) = (1 − sigmoid(z), sigmoid(z)), so the loss is the binary cross-entropy.
            return nn.functional.pad(outputs.reshape(-1, 1), (1, 0))
        return outputs

    def _forward_in_loop(self, features: Tensor) -> tuple[Tensor, RecordBackward]:
        with torch.enable_grad(), self._allow_backward():
            logits = [self.forward_batch(record[None]) for record in features]

        def backward(logit_gradients: Tensor) -> list[Tensor]:
            parameters = list(self.parameters.values())
            record_gradients = [
                torch.autograd.grad(output, parameters, gradient[None], materialize_grads=True)
                for output, gradient in zip(logits, logit_gradients, strict=True)
            ]
            return [
                torch.stack([gradient.to_dense().flatten() for gradient in gradients])
                for gradients in zip(*record_gradients, strict=True)
            ]

        return torch.cat(logits).detach(), backward

    def _forward_with_vmap(self, features: Tensor) -> tuple[Tensor, RecordBackward]:
        parameters = {name: parameter.detach() for name, parameter in self.parameters.items()}

        def project_logits(values: dict[str, Tensor], record: Tensor, direction: Tensor) -> Tensor:
            logits = self._compute_logits(
                lambda inputs: functional_call(self.module, values, inputs), record[None]
            )
            return (logits[0] * direction).sum()

        def backward(logit_gradients: Tensor) -> list[Tensor]:
            # The generator is restored, so that this pass repeats the same dropout masks.
            with fork_rng(self._device):
                generator.set_state(generator_state)
                gradients = vmap(grad(project_logits), (None, 0, 0), randomness="different")(
                    parameters, features, logit_gradients
                )
            return [gradient.reshape(len(features), -1) for gradient in gradients.values()]

        generator = torch.default_generator
        if features.is_cuda:
            generator = torch.cuda.default_generators[features.device.index]
        generator_state = generator.get_state()
        with torch.no_grad():
            logits = vmap(
                lambda record: self._compute_logits(self.module, record[None])[0],
                randomness="different",
            )(features)
        return logits, backward

    @contextmanager
    def _allow_backward(self) -> Iterator[None]:
        """cuDNN's recurrent layers have no backward pass in evaluation mode."""
        is_affected = self.mode == "eval" and self._device.type == "cuda"
        with torch.backends.cudnn.flags(enabled=False) if is_affected else nullcontext():
            yield


@lru_cache(maxsize=8)
def get_runner(model_spec: TorchModuleSpec, device: torch.device, mode: Mode) -> ModuleRunner:
    """Return the cached runner. Callers share it, so call `bind_weights` before using it."""
    return ModuleRunner(model_spec, device, mode)


@lru_cache(maxsize=16)
def _is_vectorizable(model_spec: TorchModuleSpec, device: torch.device, mode: Mode) -> bool:
    """Whether `vmap` supports the module's operations, and agrees with a loop over records."""
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(3, model_spec.features, generator=generator).to(device)
    directions = torch.rand(3, model_spec.classes, generator=generator).to(device)
    try:
        with fork_rng(device), seed_python_rngs(np.random.default_rng(0)):
            runner = ModuleRunner(model_spec, device, mode)
            rng_state = get_python_rng_state()
            actual = torch.cat(runner._forward_with_vmap(features)[1](directions), dim=1)
            if get_python_rng_state() != rng_state:  # vmap would give all records one sample.
                return False
            if mode == "train":  # Dropout masks differ between the two methods.
                return _is_vectorizable(model_spec, device, "eval")
            expected = torch.cat(runner._forward_in_loop(features)[1](directions), dim=1)
    except Exception:  # The loop raises again if the error is not specific to vmap.
        return False
    return bool((actual - expected).norm() <= 1e-2 * expected.norm())
