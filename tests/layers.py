"""Layers that map (records, WIDTH) to the same shape, from which tests assemble modules."""

import random

import torch
from torch import nn

WIDTH = 4
global_batches = []


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        outputs = self.branch(inputs)
        outputs += inputs
        return outputs.relu_()


class OffsetWithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(WIDTH))

    def forward(self, inputs):
        return nn.functional.dropout(inputs + self.offset, 0.3, self.training)


class Tokens(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(5, 1, **options)
        self.position = nn.Embedding(WIDTH, 1)

    def forward(self, inputs):
        tokens = (inputs.detach().abs() * 3).long() % 5
        positions = torch.arange(WIDTH, device=inputs.device)
        return inputs + (self.table(tokens) + self.position(positions))[:, :, 0]


class Recurrent(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.gru = nn.GRU(2, 2, batch_first=batch_first)

    def forward(self, inputs):
        return self.gru(inputs.reshape(-1, 2, 2))[0].flatten(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.1, batch_first=True)

    def forward(self, inputs):
        return inputs + self.encoder(inputs.reshape(-1, 2, 2)).flatten(1)


class Branching(nn.Module):
    """Its control flow depends on the data, so vmap cannot run it."""

    def forward(self, inputs):
        return torch.stack([row if row[0] > 0 else 2 * row for row in inputs])


class Mixing(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.method = method
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        match self.method:
            case "gated":
                return inputs + self.gate * inputs.mean(dim=0)
            case "large_batch":
                return inputs - inputs.mean(dim=0) if len(inputs) > 16 else inputs
            case "cumulative":
                return inputs.cumsum(dim=0)
            case "batch_size":
                return inputs / len(inputs)


class Stateful(nn.Module):
    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.register_buffer("buffer", torch.zeros(WIDTH))
        self.frozen = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        self.trained = nn.Parameter(torch.zeros(WIDTH))
        self.attribute = torch.zeros(WIDTH)
        self.call_count = 0

    def forward(self, inputs):
        outputs = inputs + (self.buffer + self.frozen + self.trained + self.attribute.to(inputs))
        mean = inputs.detach().mean(dim=0)
        match self.storage if self.training else None:
            case "buffer":
                self.buffer = 0.9 * self.buffer + 0.1 * mean
            case "frozen" | "trained":
                getattr(self, self.storage).data.lerp_(mean, 0.1)
            case "attribute":
                self.attribute = mean
            case "counter":
                self.call_count += 1
            case "cache":
                self.last_mean = mean
            case "large_weights" if self.trained.abs().max() > 3:
                self.trained.data.lerp_(mean, 0.1)
        return outputs


class Stochastic(nn.Module):
    """It draws from Python's generator, and its distribution rejects extreme weights."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs):
        distribution = torch.distributions.Normal(inputs, self.log_scale(inputs).exp())
        return distribution.rsample() if self.training and random.random() < 0.8 else inputs


class GlobalState(nn.Module):
    def forward(self, inputs):
        global_batches.append(len(inputs))
        return inputs


PRIVATE_LAYERS = {
    "in_place": lambda: nn.ReLU(inplace=True),
    "residual": Residual,
    "offset": OffsetWithDropout,
    "tokens": lambda: Tokens(padding_idx=0),
    "stochastic": Stochastic,
    "gru": Recurrent,
    "attention": Attention,
    "branching": Branching,
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
}
LEAKING_LAYERS = {
    "max_norm": lambda: Tokens(max_norm=0.5),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "legacy_spectral": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "sequence_first": lambda: Recurrent(batch_first=False),
    "global": GlobalState,
    **{
        method: lambda method=method: Mixing(method)
        for method in ("gated", "large_batch", "cumulative", "batch_size")
    },
    **{
        storage: lambda storage=storage: Stateful(storage)
        for storage in ("buffer", "frozen", "trained", "attribute", "counter", "cache")
    },
    "large_weights": lambda: Stateful("large_weights"),
}


def build_module(inputs, classes, layers, output_count=None, sigmoid=False):
    middle = [(PRIVATE_LAYERS | LEAKING_LAYERS)[name]() for name in layers]
    head = [nn.Linear(WIDTH, output_count or classes), *[nn.Sigmoid()] * sigmoid]
    return nn.Sequential(nn.Linear(inputs, WIDTH), *middle, *head)
