"""Models as ONNX Runtime's optimizers save them, against ONNX Runtime."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.errors import UnsupportedError
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from support.onnx_models import Net, run_onnxruntime, sqnr_db

BATCH, TOKENS, WIDTH, HEADS = 2, 5, 12, 3
MASKS = {
    "none": lambda keys: None,
    "ends": lambda keys: np.int32([keys, 3]),
    "ends and starts": lambda keys: np.int32([keys, 4, 1, 0]),
    "flags": lambda keys: np.int32(np.arange(keys) < [[keys], [2]]),
    "flags per query": lambda keys: np.int32(
        np.arange(keys) % 3 != np.arange(BATCH * TOKENS).reshape(BATCH, -1, 1) % 4
    ),
}


def contrib(net, op, *operands, **attributes):
    return net.node(op, *operands, domain="com.microsoft", **attributes)


def fed_mask(net, kind, keys):
    mask = MASKS[kind](keys)
    return (None, {}) if mask is None else (net.input("mask", mask.shape, "int32"), {"mask": mask})


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(check, mask, causal):
    net = Net()
    x, past = net.input("x", (BATCH, TOKENS, WIDTH)), net.input("past", (2, BATCH, HEADS, 2, WIDTH // HEADS))
    mask, feed = fed_mask(net, mask, TOKENS + 2)
    operands = x, net.weights(WIDTH, 3 * WIDTH), net.weights(3 * WIDTH), mask, past
    check(net, *contrib(net, "Attention", *operands, num_heads=HEADS, unidirectional=causal, outputs=2), feed=feed)


def test_attention_with_a_bias_and_narrower_values(check):
    net = Net()
    x, bias = net.input("x", (BATCH, TOKENS, WIDTH)), net.weights(1, HEADS, TOKENS, TOKENS)
    operands = x, net.weights(WIDTH, 30), net.weights(30), None, None, bias
    check(net, contrib(net, "Attention", *operands, num_heads=HEADS, qkv_hidden_sizes=[12, 12, 6], scale=0.3))


def test_quantized_attention(check):
    net = Net()
    x, weights = net.input("x", (BATCH, TOKENS, WIDTH), "uint8"), net.rng.integers(-60, 60, (WIDTH, 36), np.int8)
    mask, feed = fed_mask(net, "flags", TOKENS)
    operands = x, weights, net.weights(36), 0.01, 0.01, mask, np.uint8(120), np.int8(0)
    check(net, contrib(net, "QAttention", *operands, num_heads=HEADS), feed=feed)


@pytest.mark.parametrize("mask", ["none", "ends", "flags"])
def test_cross_attention(check, mask):
    net = Net()
    query, key, value = (net.input(name, (BATCH, count, WIDTH)) for name, count in (("q", TOKENS), ("k", 7), ("v", 7)))
    mask, feed = fed_mask(net, mask, 7)
    check(net, contrib(net, "MultiHeadAttention", query, key, value, net.weights(36), mask, num_heads=HEADS), feed=feed)


def test_embeddings_and_norms(check):
    net = Net()
    ids, segments = (net.input(name, (BATCH, TOKENS), "int32") for name in ("ids", "segments"))
    mask, feed = fed_mask(net, "flags", TOKENS)
    tables, gain = [net.weights(10, WIDTH) for _ in range(3)], net.weights(WIDTH)
    x, lengths, total = contrib(net, "EmbedLayerNormalization", ids, segments, *tables, gain, gain, mask, outputs=3)
    check(net, contrib(net, "SkipSimplifiedLayerNormalization", x, total, gain), lengths, total, feed=feed)


def test_packed_weights_are_taken_unless_they_are_for_a_gpu(check):
    def product(prepacked):
        net = Net()
        operands = net.input("x", (1, 32)), net.rng.integers(0, 256, (4, 2, 8), np.uint8), net.weights(4, 2)
        return net, contrib(net, "MatMulNBits", *operands, K=32, N=4, block_size=16, weight_prepacked=prepacked)

    check(*product(0), atol=1e-4)
    with pytest.raises(UnsupportedError, match="without prepacking"):
        check(*product(1))


@pytest.mark.parametrize(("domain", "op"), [("com.microsoft.nchwc", "ReorderInput"), ("com.microsoft", "NhwcMaxPool")])
def test_a_layout_for_one_cpu_is_refused_with_the_level_to_save_at(domain, op):
    net = Net()
    y = net.node(op, net.input("x", (1, 8, 4, 4)), domain=domain)
    with pytest.raises(UnsupportedError, match="ORT_ENABLE_EXTENDED") as raised:
        import_onnx(net.model(y), ImportOptions())
    assert "plugin" not in str(raised.value)


def test_a_cache_of_length_zero(tmp_path):
    net = Net()
    x, cache = net.input("x", (1, 3, 8)), net.input("cache", (1, "past", 8))
    keys = net.Concat(cache, net.MatMul(x, net.weights(8, 8)), axis=1)
    path = net.save(tmp_path / "m.onnx", net.MatMul(x, net.Transpose(keys, perm=[0, 2, 1])), keys)
    feeds = [net.feed(cache=(1, 0, 8)) for _ in range(8)]
    options = {"input_shapes": {"cache": (1, 0, 8)}, "policy": "coverage", "effort": "minmax", "bits": 16}
    assert offramp.compile(path, tmp_path / "out", calibration=feeds, **options).subgraphs
    for got, wanted in zip(offramp.load(tmp_path / "out").run(feeds[0]), run_onnxruntime(path, feeds[0]), strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.01)


@pytest.mark.parametrize(("queries", "keys"), [(4, 6), (6, 4), (1, 3)])
def test_causal_attention_starts_its_diagonal_after_the_past(queries, keys):
    net = Net()
    operands = [net.input(name, (1, count, 8)) for name, count in (("q", queries), ("k", keys), ("v", keys))]
    model = net.model(net.MultiHeadAttention(*operands, domain="com.microsoft", num_heads=2, unidirectional=1))
    feed = net.feed()
    got = ir.evaluate_module(import_onnx(model, ImportOptions()), feed)
    assert sqnr_db(run_onnxruntime(model, feed), got) > 90
