"""Forward pass and clipped gradient sum for a stack of the built-in CNN."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d, pad
from torch.nn.grad import conv2d_input, conv2d_weight

from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.backends import clipping
from fedmia.training.backends.batched.dense import DenseStack

# One (kernel or matrix, bias) pair per layer.
_LayerTensors = list[tuple[Tensor, Tensor]]
# With fewer input channels, one product over whole 3 × 3 patches is faster than three.
_MIN_SHIFTED_CHANNELS = 8
# Kernel gradients are (models, out, 3, 3, in), as the products yield them.
_KERNEL_AXES = (0, 1, 3, 4, 2)
_POOL_SIZE = [2, 2]
_POOL_PADDING = [0, 0]
_POOL_DILATION = [1, 1]
_aten = torch.ops.aten


class _Activations(NamedTuple):
    """The tensors that one convolution's forward pass stores for the backward pass."""

    inputs: Tensor
    outputs: Tensor
    max_indices: Tensor
    pooled: Tensor
    dropout_mask: Tensor | None


class _BackwardState(NamedTuple):
    """The gradients at the outputs of each convolution, and of each dense layer."""

    output_gradients: list[Tensor]
    head_gradients: list[Tensor]


class ConvolutionStack:
    """A `Network` of CNNs, whose models are the groups of one convolution.

    Images are (records, models · channels, height, width), in channels-last memory format. The
    head, which holds the dense layers, is a `DenseStack`.

    Attributes:
        mask_sampler: If set, maps a convolution's channel count to its (models, records, channels)
            dropout factors.
    """

    def __init__(self, model_spec: TorchModuleSpec, weights: Tensor) -> None:
        self._model_spec = model_spec
        self._model_count = len(weights)
        self._head = DenseStack(model_spec.head, weights[:, -model_spec.head.size :])
        self._parameters = self.split_parameters(weights)[0]
        self.mask_sampler: Callable[[int], Tensor] | None = None

    def split_parameters(self, stack: Tensor) -> tuple[_LayerTensors, _LayerTensors]:
        """Return views of the (models, out, in, 3, 3) kernels with their biases, and the head's."""
        views = []
        offset = 0
        in_channels = self._model_spec.input_shape[0]
        for out_channels in self._model_spec.settings.channels:
            bias_offset = offset + out_channels * in_channels * 9
            kernel = stack[:, offset:bias_offset].view(-1, out_channels, in_channels, 3, 3)
            offset = bias_offset + out_channels
            views.append((kernel, stack[:, bias_offset:offset]))
            in_channels = out_channels
        return views, self._head.split_parameters(stack[:, offset:])

    def forward(self, features: Tensor) -> Tensor:
        model_count, record_count, _ = features.shape
        images = _reshape_to_images(features, self._model_spec.input_shape[1:])
        self._kernels = [_to_channels_last(kernel.flatten(0, 1)) for kernel, _ in self._parameters]
        self._activations: list[_Activations] = []
        for kernel, (_, bias) in zip(self._kernels, self._parameters, strict=True):
            outputs = conv2d(images, kernel, bias.flatten(), padding=1, groups=model_count)
            outputs = _to_channels_last(outputs)
            # Max pooling commutes with ReLU, which then runs on a quarter of the values.
            pooled, max_indices = max_pool2d(outputs, 2, ceil_mode=True, return_indices=True)
            mask = None
            if self.mask_sampler:
                mask = self.mask_sampler(bias.shape[1]).transpose(0, 1).flatten(1)[..., None, None]
                pooled.mul_(mask)
            self._activations.append(
                _Activations(images, outputs, max_indices, pooled.relu_(), mask)
            )
            images = pooled
        return self._head.forward(images.reshape(record_count, model_count, -1).transpose(0, 1))

    predict = forward

    def backward(self, logit_gradients: Tensor) -> _BackwardState:
        state = _BackwardState([], self._head.backward(logit_gradients))
        for layer in reversed(self._activations):
            image_gradients = self._compute_image_gradients(state)
            if layer.dropout_mask is not None:
                image_gradients.mul_(layer.dropout_mask)
            output_gradients = _aten.max_pool2d_with_indices_backward(
                _aten.threshold_backward(image_gradients, layer.pooled, 0),
                layer.outputs,
                _POOL_SIZE,
                _POOL_SIZE,  # stride
                _POOL_PADDING,
                _POOL_DILATION,
                True,  # ceil_mode
                layer.max_indices,
            )
            state.output_gradients.insert(0, _to_channels_last(output_gradients))
        return state

    def compute_input_gradients(self, state: _BackwardState) -> Tensor:
        if not self._activations:
            return self._head.compute_input_gradients(state.head_gradients)
        gradients = self._compute_image_gradients(state)
        return gradients.reshape(len(gradients), self._model_count, -1).transpose(0, 1).contiguous()

    def add_gradient_sum(
        self,
        out: tuple[_LayerTensors, _LayerTensors],
        state: _BackwardState,
        *,
        scale: Tensor,
        clip: Tensor | None = None,
    ) -> None:
        convolution_views, head_views = out
        if clip is None:
            sums = [
                self._sum_layer_gradients(layer, output_gradients, scale)
                for layer, output_gradients in zip(
                    self._activations, state.output_gradients, strict=True
                )
            ]
        else:
            gradients = self.compute_kernel_gradients(state)
            norms = self.compute_gradient_norms(state, gradients)
            scale = clipping.compute_clip_factors(norms, clip).mul_(scale)
            sums = [(scale[:, None] @ kernel, scale[:, None] @ bias) for kernel, bias in gradients]
        for (kernel, bias), (kernel_sum, bias_sum) in zip(convolution_views, sums, strict=True):
            permuted_kernel = kernel.permute(_KERNEL_AXES)
            permuted_kernel.add_(kernel_sum.view_as(permuted_kernel))
            bias.add_(bias_sum.view_as(bias))
        self._head.add_gradient_sum(head_views, state.head_gradients, scale=scale)

    def compute_kernel_gradients(self, state: _BackwardState) -> _LayerTensors:
        """Return each convolution's (models, records, size) kernel and bias gradients.

        Kernels are small, so their per-record gradients are materialized.
        """
        return list(map(self._compute_record_gradients, self._activations, state.output_gradients))

    def compute_gradient_norms(
        self, state: _BackwardState, kernel_gradients: _LayerTensors
    ) -> Tensor:
        """Return the (models, records) gradient norms over all layers."""
        squared_norms = self._head.compute_gradient_norms(state.head_gradients).square_()
        for layer_gradients in kernel_gradients:
            for gradient in layer_gradients:
                squared_norms += torch.linalg.vector_norm(gradient, dim=2).square_()
        return squared_norms.sqrt_()

    def compute_inner_products(
        self, state: _BackwardState, kernel_gradients: _LayerTensors, updates: Tensor
    ) -> Tensor:
        """Return (updates, records) inner products with the gradients of a one-model stack."""
        convolution_updates, head_updates = self.split_parameters(updates)
        inner_products = self._head.compute_inner_products(state.head_gradients, head_updates)
        for (kernel, bias), (kernel_gradient, bias_gradient) in zip(
            convolution_updates, kernel_gradients, strict=True
        ):
            flat_kernel = kernel.permute(_KERNEL_AXES).flatten(1)
            inner_products += flat_kernel @ kernel_gradient[0].T + bias @ bias_gradient[0].T
        return inner_products

    def _sum_layer_gradients(
        self, layer: _Activations, output_gradients: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scaled sums of `_compute_record_gradients` without materializing the terms."""
        record_count, _, height, width = output_gradients.shape
        by_model = output_gradients.view(record_count, self._model_count, -1, height, width)
        by_model.mul_(scale.T[:, :, None, None, None])
        kernel_sum = _compute_kernel_gradient(layer.inputs, output_gradients, self._model_count)
        return kernel_sum, output_gradients.sum(dim=(0, 2, 3))

    def _compute_record_gradients(
        self, layer: _Activations, output_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (models, records, size) gradients of the kernel and of the bias."""
        record_count, _, height, width = output_gradients.shape
        group_count = record_count * self._model_count
        outputs = output_gradients.reshape(group_count, -1, height * width)
        images = layer.inputs.reshape(group_count, -1, height, width).permute(0, 2, 3, 1)
        padded_images = pad(images, (0, 0, 1, 1, 1, 1))
        if images.shape[3] >= _MIN_SHIFTED_CHANNELS:
            # A kernel's rows read the same windows at an offset, which saves most of the copy.
            windows = padded_images.unfold(2, 3, 1).mT.reshape(
                group_count, (height + 2) * width, -1
            )
            kernel_rows = [
                torch.bmm(outputs, windows[:, row * width : (row + height) * width])
                for row in range(3)
            ]
            kernel_gradient = torch.stack(kernel_rows, dim=2)
        else:
            windows = padded_images.unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 4, 5, 3, 1, 2)
            patches = windows.reshape(group_count, -1, height * width)
            kernel_gradient = torch.bmm(patches, outputs.mT).mT
        bias_gradient = output_gradients.sum(dim=(2, 3))
        return (
            kernel_gradient.reshape(record_count, self._model_count, -1).transpose(0, 1),
            bias_gradient.reshape(record_count, self._model_count, -1).transpose(0, 1),
        )

    def _compute_image_gradients(self, state: _BackwardState) -> Tensor:
        """Return the gradient at the inputs of the earliest layer that `state` covers."""
        completed_count = len(state.output_gradients)
        if not completed_count:
            head_input_gradients = self._head.compute_input_gradients(state.head_gradients)
            return _reshape_to_images(head_input_gradients, self._activations[-1].pooled.shape[2:])
        inputs = self._activations[-completed_count].inputs
        kernel = self._kernels[-completed_count]
        gradients: Tensor = conv2d_input(  # type: ignore[no-untyped-call]
            inputs.shape, kernel, state.output_gradients[0], padding=1, groups=self._model_count
        )
        return gradients


def _reshape_to_images(features: Tensor, image_size: tuple[int, ...]) -> Tensor:
    return _to_channels_last(features.transpose(0, 1).reshape(features.shape[1], -1, *image_size))


def _compute_kernel_gradient(inputs: Tensor, output_gradients: Tensor, group_count: int) -> Tensor:
    shape = (output_gradients.shape[1], inputs.shape[1] // group_count, 3, 3)
    gradient: Tensor = conv2d_weight(  # type: ignore[no-untyped-call]
        inputs, shape, output_gradients, padding=1, groups=group_count
    )
    return gradient.permute(0, 2, 3, 1).contiguous()


def _to_channels_last(images: Tensor) -> Tensor:
    # `contiguous` keeps the strides of a single channel, and convolution then uses the slow layout.
    if images.stride(1) == 1:
        return images
    return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
