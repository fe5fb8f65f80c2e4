"""Strategies and mods as a user would write them."""

import os
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg


class Shrinking(FedAvg):
    """Scales the first layer after averaging, and returns the layers in another order."""

    def __init__(self, factor=1.0, **settings):
        super().__init__(**settings)
        self.factor = factor

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        arrays["0.weight"] = Array(self.factor * arrays["0.weight"].numpy())
        return ArrayRecord(dict(sorted(arrays.items()))), metrics


class Twice(FedAvg):
    def configure_train(self, *arguments):
        return 2 * list(super().configure_train(*arguments))


class Personal(FedAvg):
    def configure_train(self, server_round, arrays, *rest):
        halved = ArrayRecord({name: Array(array.numpy() / 2) for name, array in arrays.items()})
        return super().configure_train(server_round, halved, *rest)


class OwnLoop(FedAvg):
    def start(self, *arguments, **settings):
        raise NotImplementedError


def noisy(message, context, call_next):
    """Noise from the global generator, growing with the client's number and its turns so far."""
    train_requests = context.state.get("turns", {"count": 0})["count"] + 1
    context.state["turns"] = ConfigRecord({"count": train_requests})
    reply = call_next(message, context)
    bias = reply.content["arrays"]["0.bias"].numpy()
    scale = 0.01 * train_requests * context.node_config["partition-id"]
    reply.content["arrays"]["0.bias"] = Array(bias + np.random.normal(0, scale, bias.shape))  # noqa: NPY002
    return reply


def noisy_but_stalling(message, context, call_next):
    """The doomed node stalls inside a block. The others wait for that, so it must get one."""
    stalled = Path(os.environ["STALLED_FILE"])
    while "DOOMED_NODE" in os.environ or not stalled.exists():
        if "DOOMED_NODE" in os.environ:
            stalled.touch()
        time.sleep(0.05)
    return noisy(message, context, call_next)


def untouched(message, context, call_next):
    reply = call_next(message, context)
    message.content["arrays"].clear()
    return reply


def again(message, context, call_next):
    call_next(message, context)
    return call_next(message, context)


def broken(message, context, call_next):
    raise OSError("the ward's disk is gone")


def dying(message, context, call_next):
    os._exit(9)


class ExtraInstructions(FedAvg):
    def __init__(self, record_name="config", key="lr"):
        super().__init__()
        self.record_name = record_name
        self.key = key

    def configure_train(self, *arguments):
        messages = list(super().configure_train(*arguments))
        for message in messages:
            message.content[self.record_name] = ConfigRecord({self.key: 0.0})
        return messages


def scale_bias_by_lr(message, context, call_next):
    factor = message.content.config_records["config"].get("lr")
    reply = call_next(message, context)
    reply.content["arrays"]["0.bias"] = Array(factor * reply.content["arrays"]["0.bias"].numpy())
    return reply


def reorder_arrays(message, context, call_next):
    """Each client replies in an order of its own."""
    reply = call_next(message, context)
    items = list(reply.content["arrays"].items())
    shift = 2 * (1 + context.node_config["partition-id"])
    reply.content["arrays"] = ArrayRecord(dict(items[shift:] + items[:shift]))
    return reply


last_replies = {}


def keep_last_reply(message, context, call_next):
    reply = call_next(message, context)
    last_replies["bias"] = reply.content["arrays"]["0.bias"].numpy()
    return reply
