"""The kernel of `cached_attention` against plain attention, for every remainder of its loops."""

import numpy as np

from offramp import ir
from support.graphs import module_of, tensor
from support.native import compile_all

# tokens, heads, groups, rows, depth, the values' depth
SHAPES = [(5, 9, 3, 70, 64, 64), (4, 4, 1, 33, 13, 41), (3, 2, 2, 3, 1, 1)]


def test_only_the_visible_rows_are_read():
    random, modules = np.random.default_rng(0), []
    for tokens, heads, groups, rows, depth, width in SHAPES:
        params = [tensor(tokens, heads, depth), tensor(groups, rows, depth), tensor(groups, rows, width)]
        params.append(tensor(tokens, dtype="int32"))
        modules.append(module_of(params, ir.apply("cached_attention", *params, scale=0.3)))
    for module, native in zip(modules, compile_all([module.main for module in modules]), strict=True):
        queries, keys, values = (random.normal(size=x.shape).astype("float32") for x in module.main.params[:3])
        rows, share = keys.shape[1], queries.shape[1] // len(keys)
        for most in (rows + 5, rows - 1, 1):
            visible = np.int32([most, *random.integers(-1, most + 1, len(queries) - 1)])
            scores = np.einsum("thd,hrd->thr", queries, keys.repeat(share, 0)) * 0.3
            powers = np.exp(scores) * (np.arange(rows) < visible.clip(1)[:, None, None])
            wanted = np.einsum("thr,hrd->thd", powers / powers.sum(2, keepdims=True), values.repeat(share, 0))
            arguments = [queries, keys.copy(), values.copy(), visible]
            arguments[1][:, most:] = arguments[2][:, most:] = np.nan
            for (got,) in (native(*arguments), native(*arguments, threads=3), ir.evaluate(module.main, arguments)):
                np.testing.assert_allclose(got, wanted, atol=1e-5)
