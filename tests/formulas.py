"""NumPy arithmetic on a method's weights, for working out its losses independently."""

import numpy as np

import toy
from cbm_core.saved.model import create_method
from cbm_shards.format.dataset import Dataset


def built(data, name, settings=None):
    return create_method(toy.config(name, settings), Dataset(data).schema).eval()


def total(losses):
    return sum(loss.weight * loss.value for loss in losses.values())


def linear(layer, inputs):
    return inputs @ layer.weight.detach().double().numpy().T + layer.bias.detach().double().numpy()


def cross_entropy(logits, labels):
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), np.asarray(labels, int)]


def row_features(method, batch):
    return method.predictor.encoder(batch.image).detach().double().numpy()[batch.owner]


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def relu(values):
    return np.maximum(values, 0)
