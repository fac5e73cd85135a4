"""Training in float64 NumPy, on one process, from the papers' formulas. It imports nothing of distamp."""

import numpy as np

FEATURES, HIDDEN, CLASSES = 6, 16, 3


def initial_weights():
    random = np.random.RandomState(7)
    shapes = [(FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
    return [(random.randn(*shape) * 0.4).astype(np.float32).astype(np.float64) for shape in shapes]


def examples(count, seed=0):
    random = np.random.RandomState(seed)
    x = random.randn(count, FEATURES).astype(np.float32)
    return x, (x @ np.random.RandomState(1).randn(FEATURES, CLASSES)).argmax(axis=1)


def forward(weights, x):
    hidden = np.tanh(x @ weights[0] + weights[1])
    logits = hidden @ weights[2] + weights[3]
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def scores(weights, x, y):
    _, log_p = forward(weights, x)
    return -log_p[np.arange(len(y)), y].mean(), (log_p.argmax(axis=1) == y).mean()


def gradients(weights, x, y):
    hidden, log_p = forward(weights, x)
    d_logits = (np.exp(log_p) - np.eye(CLASSES)[y]) / len(y)
    d_hidden = d_logits @ weights[2].T * (1 - hidden**2)
    return [x.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_logits, d_logits.sum(axis=0)]


def update(name, w, g, slots, t, lr, decay, momentum=0.9, nesterov=False, trust=0.001, epsilon=1e-8):
    """One variable's new value at update t, counted from 1."""
    norm, is_matrix = np.linalg.norm, w.ndim > 1
    decay = decay if is_matrix else 0
    m, v = slots.get("m", 0), slots.get("v", 0)
    if name == "sgd":
        g = g + decay * w
        slots["m"] = m = momentum * m + g
        return w - lr * (g + momentum * m if nesterov else m)
    if name == "lars":
        local = trust * norm(w) / (norm(g) + decay * norm(w)) if is_matrix else 1
        slots["m"] = m = momentum * m + lr * local * (g + decay * w)
        return w - m
    slots["m"], slots["v"] = m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + epsilon) + decay * w
    return w - lr * (norm(w) / norm(direction) if name == "lamb" and is_matrix else 1) * direction


def train(batches, rates, name="sgd", decay=0.0, clip=None, **options):
    """The weights after each update, and each update's loss."""
    weights = initial_weights()
    slots = [{} for _ in weights]
    history, losses = [], []
    for t, ((x, y), lr) in enumerate(zip(batches, rates, strict=True), start=1):
        losses.append(scores(weights, x, y)[0])
        grads = gradients(weights, x, y)
        total = np.sqrt(sum((g**2).sum() for g in grads))
        grads = [g * min(1, (clip or total) / total) for g in grads]
        weights = [update(name, *each, t, lr, decay, **options) for each in zip(weights, grads, slots, strict=True)]
        history.append(weights)
    return history, losses


def stream(x, y, batch, steps, seed=0):
    epochs = range(steps * batch // len(x) + 1)
    order = np.concatenate([np.random.RandomState([seed, epoch]).permutation(len(x)) for epoch in epochs])
    return [(x[chosen], y[chosen]) for chosen in order[: steps * batch].reshape(steps, batch)]


def relative_error(found, expected):
    """Against how far training has moved the weights, so that doing nothing scores 1."""
    off, moved = (
        np.concatenate([(a - b).ravel() for a, b in zip(other, expected, strict=True)])
        for other in (found, initial_weights())
    )
    return np.linalg.norm(off) / np.linalg.norm(moved)
