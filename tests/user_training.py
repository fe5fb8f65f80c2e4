"""Local training functions as a user would write them."""

import copy
import random

import numpy as np
import torch
from torch.nn.functional import cross_entropy

seen_batches = []


def train(net, trainloader, epochs, lr, device):
    """The calling convention of Flower's PyTorch quickstart."""
    net.to(device)
    net.train()
    optimizer = torch.optim.SGD(net.parameters(), lr=lr)
    losses = []
    for _ in range(epochs):
        for batch in trainloader:
            optimizer.zero_grad()
            loss = cross_entropy(net(batch["img"].to(device)), batch["label"].to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / (epochs * len(trainloader))


def train_with_random_jitter(classifier, batches, /, scale=0.1, *, learning_rate):
    optimizer = torch.optim.SGD(classifier.parameters(), lr=learning_rate)
    for features, labels in batches:
        jitter = torch.randn_like(features) * random.random() * np.random.rand()  # noqa: NPY002
        optimizer.zero_grad()
        cross_entropy(classifier(features + scale * jitter), labels).backward()
        optimizer.step()


def record_batches(model, loader, epochs, server_round, proximal_mu):
    seen_batches.append((server_round, proximal_mu, [list(loader) for _ in range(epochs)]))
    train(model, loader, 1, 0.1, "cpu")


def store_data_on_module(net, trainloader):
    assert not hasattr(net, "previous_batch")
    net.previous_batch = next(iter(trainloader))
    train(net, trainloader, 1, 0.1, "cpu")


def train_copy(net, trainloader):
    net = copy.deepcopy(net)
    train(net, trainloader, 1, 0.1, "cpu")
    return net


def unfreeze(net, trainloader):
    train(net.requires_grad_(), trainloader, 1, 0.1, "cpu")


def broadcast_targets(net, trainloader):
    features, labels = next(iter(trainloader))
    torch.nn.functional.mse_loss(net(features)[:, :1], labels.float())


def read_unknown_key(net, trainloader):
    return next(iter(trainloader))["pixels"]


def with_validation(net, trainloader, valloader, epochs):
    raise NotImplementedError


def without_loader(net, epochs):
    raise NotImplementedError


def yield_losses(net, trainloader):
    yield 0.0
