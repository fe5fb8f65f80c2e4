"""Verifies a user's module by its behavior, so that it cannot fail or leak unnoticed."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedmia.core.randomness import get_python_rng_state, seed_python_rngs
from fedmia.core.user_code import describe_exception
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.privacy.mechanism import Unit
from fedmia.training.backends.module.runner import Mode, ModuleRunner
from fedmia.training.device import fork_rng

_CPU = torch.device("cpu")
_MODES: tuple[Mode, ...] = ("train", "eval")
_BATCH_SIZES = (2, 7, 65)
# Standard deviations of noise on the initial weights, where a gate of 0 can hide batch dependence.
_PERTURBATION_STDS = (0.0, 0.1, 1.0, 10.0)
_EXAMPLE_SIZE = 5
_TOLERANCE = 1e-4
_CONSTANT_REMEDY = "keep it constant (for random numbers, use the global generators)"


class _LayerCall(NamedTuple):
    """One record's input and output in one call of a layer."""

    layer: nn.Module
    inputs: Tensor
    outputs: Tensor


def sample_records(features: Tensor) -> Tensor:
    """Return enough rows of `features` for two batches of the largest verified size, on the CPU."""
    row_indices = np.random.default_rng(0).integers(len(features), size=2 * _BATCH_SIZES[-1])
    return features[row_indices.tolist()].cpu()


def find_module_errors(
    model_spec: TorchModuleSpec,
    records: Tensor,
    units: frozenset[Unit],
    local_names: frozenset[str] = frozenset(),
) -> list[str]:
    """Return why the module cannot be trained, or cannot be trained privately.

    Args:
        model_spec: The module's factory and shapes.
        records: The result of `sample_records`.
        units: The privacy units of the DP mechanisms that it trains under.
        local_names: The tensors that never leave a client, which client-level DP need not cover.
    """
    try:
        module = model_spec.build_module()
        if not isinstance(module, nn.Module):
            return [f"the factory returned {type(module).__name__}, not an nn.Module"]
        errors = [*_find_unsupported_layers(module, units, local_names)]
        errors = errors or [*_find_output_errors(model_spec, records[:_EXAMPLE_SIZE])]
        for noise_std in _PERTURBATION_STDS:
            # A valid module may reject arbitrary weights, as `Normal` rejects a scale of 0.
            with suppress(ValueError, RuntimeError) if noise_std else nullcontext():
                errors = errors or find_behavior_errors(
                    model_spec, _perturb_weights(model_spec, noise_std), records, units, local_names
                )
        if not errors and "record" in units:
            errors = [*_find_batch_size_dependence(model_spec, records[:_EXAMPLE_SIZE])]
    except Exception as error:  # The user's code may raise anything.
        shape = (_EXAMPLE_SIZE, *model_spec.input_shape)
        return [f"it fails on a batch of shape {shape} with {describe_exception(error)}"]
    return errors


def find_behavior_errors(
    model_spec: TorchModuleSpec,
    weights: Tensor,
    records: Tensor,
    units: frozenset[Unit],
    local_names: frozenset[str] = frozenset(),
) -> list[str]:
    """Return the state changes, and under record-level DP the batch dependence, at `weights`."""
    for mode in _MODES:
        runner = ModuleRunner(model_spec, _CPU, mode)
        runner.bind_weights(weights.clone())
        if not units:
            errors = _find_carried_state(model_spec, runner, weights, records)
        else:
            errors = _find_dp_violations(
                runner, records, local_names, is_record_level="record" in units
            )
        error = next(errors, None)
        if error:
            return [error]
    return []


def _perturb_weights(model_spec: TorchModuleSpec, noise_std: float) -> Tensor:
    rng = np.random.default_rng(0)
    weights = model_spec.create_initial_weights(rng)
    size = model_spec.trained_size
    weights[:size] += noise_std * rng.standard_normal(size, dtype=np.float32)
    return torch.from_numpy(weights)


def _run_seeded(runner: ModuleRunner, records: Tensor, seed: int = 0) -> Tensor:
    with fork_rng(_CPU), seed_python_rngs(np.random.default_rng(seed)), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        return runner.forward_batch(records)


def _is_deterministic(runner: ModuleRunner, records: Tensor) -> bool:
    with fork_rng(_CPU), seed_python_rngs(np.random.default_rng(0)), torch.no_grad():
        python_state = get_python_rng_state()
        torch_state = torch.get_rng_state()
        runner.forward_batch(records)
        return get_python_rng_state() == python_state and torch.get_rng_state().equal(torch_state)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _describe_layer(name: str, layer: nn.Module) -> str:
    return f"the layer '{name}' ({type(layer).__name__})" if name else type(layer).__name__


def _find_unsupported_layers(
    module: nn.Module, units: frozenset[Unit], local_names: frozenset[str]
) -> Iterator[str]:
    """Yield errors for known layer types, with a more specific remedy than a behavioral check."""
    for name, layer in module.named_modules():
        description = _describe_layer(name, layer)
        has_statistics = getattr(layer, "running_mean", None) is not None
        if "record" not in units and f"{name}.running_mean" in local_names:
            has_statistics = False
        remedy = None
        if any(map(is_lazy, layer.parameters(recurse=False))):
            yield f"{description} is lazy and has no size yet; specify its input size"
        elif isinstance(layer, nn.modules.batchnorm._BatchNorm):
            remedy = (has_statistics or "record" in units) and "use GroupNorm or LayerNorm"
        elif has_statistics:
            remedy = "set track_running_stats=False"
        elif getattr(layer, "max_norm", None) and isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            is_covered = "record" not in units and layer.weight.requires_grad
            remedy = not is_covered and "remove max_norm, which rescales the rows that it reads"
        if units and remedy:
            yield f"DP cannot cover {description}; {remedy}"
    if not any(parameter.requires_grad for parameter in module.parameters()):
        yield "it has no trainable parameter; set requires_grad=True on at least one"


def _find_output_errors(model_spec: TorchModuleSpec, records: Tensor) -> Iterator[str]:
    runner = ModuleRunner(model_spec, _CPU, "train")
    logits = _run_seeded(runner, records)
    expected_shape = (len(records), model_spec.classes)
    is_regression = model_spec.classes == 1
    if logits.shape != expected_shape and is_regression:
        yield f"it must return one value per record for regression, not {tuple(logits.shape)}"
        return
    if logits.shape != expected_shape:
        yield (
            f"it must return one logit per class, {expected_shape}, or a single logit for two "
            f"classes, not {tuple(logits.shape)}"
        )
        return
    with fork_rng(_CPU), seed_python_rngs(np.random.default_rng(0)), torch.enable_grad():
        runner.forward_batch(records).sum().backward()  # type: ignore[no-untyped-call]
    runner.bind_weights(_perturb_weights(model_spec, _PERTURBATION_STDS[-1]))
    with suppress(ValueError, RuntimeError):
        logits = torch.cat([logits, _run_seeded(runner, records)])
    runner.bind_weights(_perturb_weights(model_spec, 0))
    if ((logits >= 0) & (logits <= 1)).all() and not is_regression:
        if torch.allclose(logits.sum(dim=1), torch.ones(len(logits))):
            yield "it returns probabilities instead of logits; remove the final softmax"
        elif logits[: len(records), -1].all():
            yield "it returns probabilities instead of logits; remove the final sigmoid"
    # A Poisson batch may hold one record.
    runner.module.eval()
    if _run_seeded(runner, records[:1]).shape != (1, model_spec.classes):
        yield "it drops the batch axis for a single record; pass dim to squeeze()"


def _get_changed_names(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def _find_carried_state(
    model_spec: TorchModuleSpec, runner: ModuleRunner, weights: Tensor, records: Tensor
) -> Iterator[str]:
    """Without DP, state may change if it is federated, or is overwritten without being read."""
    previous_batch = records[:_EXAMPLE_SIZE]
    batch = records[-_EXAMPLE_SIZE:]
    fresh_runner = ModuleRunner(model_spec, _CPU, runner.mode)
    fresh_runner.bind_weights(weights.clone())
    initial_state = fresh_runner.hash_state(include_federated=False)
    expected_logits = _run_seeded(fresh_runner, batch)
    expected_state = fresh_runner.hash_state(include_federated=False)
    _run_seeded(runner, previous_batch)
    runner.bind_weights(weights.clone())
    logits = _run_seeded(runner, batch)
    names = _get_changed_names(expected_state, runner.hash_state(include_federated=False))
    if not _is_close(logits, expected_logits):
        names = names or _get_changed_names(initial_state, expected_state)
    for name in names:
        yield (
            f"'{name}' changes in the forward pass, and would pass from client to client; make it "
            f"a floating-point buffer, which is averaged like the weights, or {_CONSTANT_REMEDY}"
        )


def _find_dp_violations(
    runner: ModuleRunner, records: Tensor, local_names: frozenset[str], *, is_record_level: bool
) -> Iterator[str]:
    initial_state = runner.hash_state(include_federated=True)
    dependent_layers = []
    for size in _BATCH_SIZES:
        _run_seeded(runner, records[:size])
        if is_record_level:
            dependent_layers += _find_mixing_layer(runner, records[:size], records[-size:].clone())
    if is_record_level:
        _run_seeded(runner, records[:1])
    for name in _get_changed_names(initial_state, runner.hash_state(include_federated=True)):
        # A client's whole update is clipped, however its parameters were changed.
        if is_record_level or not (name in runner.parameters or name in local_names):
            is_spectral = name.endswith(("_u", "_v"))
            remedy = "remove the normalization" if is_spectral else _CONSTANT_REMEDY
            yield f"DP cannot cover '{name}', which the forward pass changes; {remedy}"
    for description in dependent_layers:
        yield (
            f"in {description}, a record's output depends on the rest of its batch, which DP "
            f"cannot cover; keep the batch on the first axis and do not reduce over it"
        )


def _find_mixing_layer(runner: ModuleRunner, batch: Tensor, other_batch: Tensor) -> list[str]:
    """Replace all records but one, and describe the innermost layer whose output for it changes."""
    index = len(batch) // 2
    other_batch[index] = batch[index]
    if _is_close(_run_seeded(runner, other_batch)[index], _run_seeded(runner, batch)[index]):
        return []
    names = {layer: name for name, layer in runner.module.named_modules()}
    calls: list[_LayerCall] = []

    def record_call(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = (*inputs[:1], output)
        if inputs and all(
            torch.is_tensor(tensor) and tensor.shape[:1] == (len(batch),) for tensor in tensors
        ):
            calls.append(
                _LayerCall(layer, inputs[0][index].float().clone(), output[index].float().clone())
            )

    with nn.modules.module.register_module_forward_hook(record_call):
        _run_seeded(runner, batch)
        call_count = len(calls)
        _run_seeded(runner, other_batch)
    for first, second in zip(calls[:call_count], calls[call_count:], strict=False):
        is_same_call = first.layer is second.layer and first.layer in names
        if (
            is_same_call
            and _is_close(first.inputs, second.inputs)
            and not _is_close(first.outputs, second.outputs)
        ):
            return [_describe_layer(names[first.layer], first.layer)]
    return [_describe_layer("", runner.module)]


def _find_batch_size_dependence(model_spec: TorchModuleSpec, records: Tensor) -> Iterator[str]:
    """DP-SGD runs each record separately, which must give the same outputs as a batch."""
    for mode in _MODES:
        runner = ModuleRunner(model_spec, _CPU, mode)
        runner.bind_weights(_perturb_weights(model_spec, 0.01))
        logits = _run_seeded(runner, records)
        is_deterministic = _is_deterministic(runner, records)
        separate_logits = torch.cat([_run_seeded(runner, record[None]) for record in records])
        if is_deterministic and not _is_close(separate_logits, logits):
            yield (
                "a record's output depends on the size of its batch or on its index in it, which "
                "record-level DP cannot cover; compute each record independently"
            )
            return
