"""Fits one layer's integer weights and its bias, so that from quantized inputs it gives the float layer's sums.

`refit` is least-squares reconstruction of the layer's output, `round` is GPTQ (Frantar et al., 2023), and `bias` is
empirical bias correction (Nagel et al., 2019).

Arrays are batched over a convolution's groups: inputs [G, rows, K], sums [G, rows, filters], weights [G, filters, K].
Rows are in sample order, so that the last ones, which are held out, come from other samples than the first.
"""

import itertools
import math
from functools import cached_property

import numpy as np

from offramp.ir import Array

_WIDEST_BLOCK = 1152  # longer filters are treated in independent blocks, which keeps the cost linear in their length
_PANEL = 64
_RIDGES = (0.02, 0.3, 5.0)  # times the inputs' mean power and the ratio of unknowns to rows
_FEWEST_ROWS = 8
_MOST_RESTORED = 2.0  # a filter that lost more than half of its response has little but noise to amplify


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _damped(gram: Array, share: float) -> Array:
    power = np.einsum("gkk->g", gram, dtype=np.float64) / gram.shape[1]
    return np.asarray(gram + np.eye(gram.shape[1]) * (share * power + 1e-9 * power.max() + 1e-30)[:, None, None])


def _response(targets: Array, errors: Array) -> Array:
    """For each filter, the slope of its sums against their centred `targets`, which is one without attenuation."""
    power = np.einsum("grf,grf->gf", targets, targets)
    return np.asarray(1 - np.einsum("grf,grf->gf", targets, errors) / np.where(power > 0, power, 1))


class Regression:
    """`emphasis` [G, rows, filters] says how much an error in each of the `targets` matters."""

    def __init__(self, inputs: Array, targets: Array, emphasis: Array) -> None:
        self._inputs, self._targets, self._emphasis = inputs, targets, emphasis
        self._rows, length = inputs.shape[1:]
        self._split = self._rows * 3 // 4
        edges = np.linspace(0, length, math.ceil(length / _WIDEST_BLOCK) + 1).astype(int).tolist()
        self._blocks = list(itertools.starmap(slice, itertools.pairwise(edges)))
        # A group's filters share one Gram matrix, and so one weight per row.
        shares = emphasis.sum(2, keepdims=True)
        self._shares = shares / shares.mean(1, keepdims=True)

    @cached_property
    def _centred(self) -> Array:
        return self._centre(self._inputs)

    @cached_property
    def _grams(self) -> list[tuple[Array, Array]]:
        """For each block of inputs, the Gram matrix of the rows that are fitted, and of those that are held out."""
        parts = [np.split(self._centred[:, :, block], [self._split], 1) for block in self._blocks]
        return [(_t(kept) @ kept, _t(held) @ held) for kept, held in parts]

    def _centre(self, columns: Array) -> Array:
        """Subtracts each column's weighted mean, since the bias corrects means, and applies the rows' weights."""
        centred = columns - _t(self._shares) @ columns / self._rows
        centred *= np.sqrt(self._shares)
        return np.asarray(centred)

    def refit(self, weights: Array) -> Array:
        """Ridge regression toward `weights`. The held-out rows choose the ridge, or reject the change."""
        if self._rows < _FEWEST_ROWS:
            return weights
        weights, importance = weights.copy(), self._emphasis.mean(1)
        targets = self._centre(self._targets)
        errors = targets - self._centred @ _t(weights)
        before = _response(targets, errors)
        for block, (kept, held) in zip(self._blocks, self._grams, strict=True):
            inputs = self._centred[:, :, block]
            from_kept = _t(inputs[:, : self._split]) @ errors[:, : self._split]
            from_held = _t(inputs[:, self._split :]) @ errors[:, self._split :]
            benefits = {}
            for ridge in (ridge * inputs.shape[2] / self._rows for ridge in _RIDGES):
                change = np.linalg.solve(_damped(kept, ridge), from_kept).astype(np.float32)
                benefits[ridge] = float(((change * (2 * from_held - held @ change)).sum(1) * importance).sum())
            if benefits[ridge := max(benefits, key=benefits.__getitem__)] > 0:
                change = np.linalg.solve(_damped(kept + held, ridge), from_kept + from_held).astype(np.float32)
                weights[:, :, block] += _t(change)
                errors -= inputs @ change
        # Least squares on noisy inputs shrinks the weights. That suits the many weak rows, but it also weakens the
        # rare strong ones, such as a detector's objects. So each filter gets back the response that it had.
        restored = (np.minimum(before, 1) / np.maximum(_response(targets, errors), 1e-6)).clip(1, _MOST_RESTORED)
        return np.asarray(weights * restored[:, :, None])

    def round(self, steps: Array, largest: int) -> Array:
        """Rounds weights given in steps, one input at a time, letting the later ones make up for the error so far."""
        codes = np.empty_like(steps)
        for block, (kept, held) in zip(self._blocks, self._grams, strict=True):
            gram = _damped(kept + held, 0.002 + 0.3 * kept.shape[1] / self._rows)
            order = np.einsum("gkk->k", gram).argsort(kind="stable")  # the strongest inputs are rounded first
            factor = np.linalg.cholesky(gram[:, order][:, :, order])
            feedback = _t(factor / np.einsum("gkk->gk", factor)[:, None]).astype(np.float32, order="C")
            columns = block.start + order
            codes[:, :, columns] = _t(_round_with_feedback(_t(steps[:, :, columns]).copy(), feedback, largest))
        return codes

    def bias(self, weights: Array, prior: Array) -> Array:
        """Adds the mean error to `prior` [G, filters], shrunk by how much two halves of the rows disagree on it."""
        if self._rows < 2:
            return prior
        halves = (np.array_split(rows, 2, 1) for rows in (self._inputs, self._targets, self._emphasis))
        first, second = (_mean_error(weights, *half) - prior for half in zip(*halves, strict=True))
        mean, importance = (first + second) / 2, self._emphasis.mean(1)
        trust = (first * second * importance).sum() / ((mean**2 * importance).sum() + 1e-300)
        return np.asarray(prior + np.clip(trust, 0, 1) * mean)

    def centre_of_inputs(self) -> Array:
        return np.asarray(_t(self._shares) @ self._inputs / self._rows)

    def input_power(self) -> Array:
        return np.asarray(np.einsum("grk,grk->gk", self._centred, self._centred))


def _mean_error(weights: Array, inputs: Array, targets: Array, emphasis: Array) -> Array:
    """Each filter's weighted mean error."""
    if (emphasis == emphasis[:, :1]).all():  # the mean of the sums is then the sum of the means, which is far cheaper
        return np.asarray(targets.mean(1, np.float64) - (weights @ inputs.mean(1, np.float64)[:, :, None])[:, :, 0])
    errors = (targets - inputs @ _t(weights)) * emphasis
    return np.asarray(errors.sum(1, np.float64) / emphasis.sum(1, np.float64))


def _round_with_feedback(steps: Array, feedback: Array, largest: int) -> Array:
    """`steps` is [G, K, filters]. With the Gram matrix as L D L', `feedback` is L', and rounding runs from the end."""
    codes, errors = np.empty_like(steps), np.zeros_like(steps)
    for end in range(steps.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = steps[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for k in reversed(range(start, end)):
            nearby = (feedback[:, k, None, k + 1 : end] @ errors[:, k + 1 : end])[:, 0]
            codes[:, k] = np.minimum(np.maximum(np.rint(wanted[:, k - start] + nearby), -largest), largest)
            errors[:, k] = steps[:, k] - codes[:, k]
    return codes
