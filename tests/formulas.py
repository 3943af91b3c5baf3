"""NumPy arithmetic on a method's weights, for working out its losses independently."""

import numpy as np

import toy
from cbm_core.saved.model import create_method
from cbm_shards.format.dataset import Dataset


def build_method(data, name, settings=None):
    """Build the untrained method `name` for the packed `data`, in evaluation mode."""
    return create_method(toy.config(name, settings), Dataset(data).schema).eval()


def total(losses):
    """Return the weighted sum of a method's `losses`."""
    return sum(loss.weight * loss.value for loss in losses.values())


def linear(layer, inputs):
    """Apply the weights of a PyTorch linear `layer` to the NumPy array `inputs`."""
    return inputs @ layer.weight.detach().double().numpy().T + layer.bias.detach().double().numpy()


def cross_entropy(logits, labels):
    """Return each row's cross-entropy."""
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), np.asarray(labels, int)]


def row_features(method, batch):
    """Return the encoder's features for each annotation row of `batch`."""
    return method.predictor.encoder(batch.image).detach().double().numpy()[batch.owner]


def sigmoid(logits):
    """Return the logistic function of each of the `logits`."""
    return 1 / (1 + np.exp(-logits))


def softmax(logits, axis=-1):
    """Turn `logits` into probabilities along `axis`."""
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def relu(values):
    """Replace negative `values` with zero."""
    return np.maximum(values, 0)


def privileged_one_hot(codes):
    """Return the vector a for the toy data's privileged `codes`: 4 annotators, and 10 bins of seconds."""
    annotator, seconds = np.asarray(codes).T
    return np.hstack([annotator[:, None] == np.arange(4), seconds[:, None] == np.arange(10)])


def head_logits(method, batch):
    """Return the logits of a method's linear label head for each annotation row of `batch`."""
    return linear(method.predictor.head.layers[0], row_features(method, batch))
