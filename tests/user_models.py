"""Model factories as a user would write them."""

import torch
from torch import nn


def mlp(inputs, classes, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, classes))


def dressed(inputs, classes):
    frozen = nn.Linear(inputs, 12).requires_grad_(False)
    return nn.Sequential(frozen, nn.LayerNorm(12), nn.Dropout(0.2), nn.Linear(12, classes))


def batch_norm(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))


def lazy(inputs, classes):
    return nn.LazyLinear(classes)


def softmax(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, classes), nn.Softmax(dim=1))


def extra_output(inputs, classes):
    return nn.Linear(inputs, classes + 1)


def wrong_inputs(inputs, classes):
    return nn.Linear(inputs + 1, classes)


class Wrapped(nn.Module):
    def __init__(self, inputs, classes, how):
        super().__init__()
        self.layer, self.how = nn.Linear(inputs, classes), how
        self.register_buffer("seen", torch.zeros(inputs))
        self.memory = nn.LSTM(inputs, inputs, batch_first=True) if how == "lstm" else None

    def forward(self, records):
        match self.how:
            case "centring":
                return self.layer(records - records.mean(dim=0))
            case "remembering":
                self.seen += records.sum(dim=0)
            case "borrowing":
                return self.layer(records) + records @ self.layer.weight.T
            case "squeezing":
                return self.layer(records).squeeze()
            case "lstm":
                return self.layer(self.memory(records[:, None])[0][:, 0])
        return self.layer(records)
