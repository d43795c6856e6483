"""Decoders become entries around one cache, and the attention operators that they are made of."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from offramp.ir.passes import simplify
from offramp.ir.text import format_module, parse_module
from support import decoders
from support.decoders import builder_decoder, reference_logits, spelled_out_decoder
from support.onnx_models import Net, run_onnxruntime, sqnr_db

IDS = np.random.default_rng(0).integers(0, decoders.VOCABULARY, (1, 42))


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (builder_decoder, True),
        (spelled_out_decoder, True),
        (lambda: spelled_out_decoder(position_ids=False), True),
        (lambda: builder_decoder(rotary_interleaved=1, scale=0.1), True),
        (lambda: builder_decoder(local_window_size=9), False),
        (lambda: builder_decoder(softcap=2.0), False),
    ],
)
def test_entries_share_a_cache_and_give_the_last_logits(model, is_fused):
    notices = []
    module = parse_module(format_module(import_onnx(model(), ImportOptions(context=42, notify=notices.append))))
    assert (module.input_names, module.output_names, module.context) == (("input_ids",), ("logits",), 42)
    entries = {entry.main.params[0].size: simplify(entry).main for entry in module.entries}
    assert [node.op for node in entries[1].nodes].count("cached_attention") == 2 * is_fused
    assert any("whole cache" in notice for notice in notices) != is_fused
    wanted, state, held = reference_logits(model(), IDS), module.state, 0
    for width in (1, 4, 32, 1, 4):
        logits, *state = ir.evaluate(entries[width], [IDS[:, held : held + width], *state])
        held += width
        assert sqnr_db([wanted[:, held - 1 : held]], [logits]) > 80
    with pytest.raises(offramp.OfframpError, match="cache of 42 tokens is full"):
        ir.evaluate(entries[1], [IDS[:, :1], *state])


@pytest.mark.parametrize("masked", [False, True])
def test_attention_over_an_encoders_keys_keeps_its_mask(masked):
    def cross(net, x):
        keys, values = (net.input(name, (1, 1, 5, decoders.WIDTH)) for name in ("keys", "values"))
        scores = net.Mul(net.MatMul(net.Unsqueeze(x, [1]), net.Transpose(keys, perm=[0, 1, 3, 2])), 0.05)
        if masked:
            scores = net.Where(net.Cast(net.input("heard", (1, 5), "int64"), to=9), scores, -1e9)
        return net.Squeeze(net.MatMul(net.Softmax(scores), values), [1])

    entry = import_onnx(spelled_out_decoder(extra=cross), ImportOptions(context=8)).entries[-1]
    assert [node.op for node in entry.main.nodes].count("cached_attention") == (0 if masked else 3)
    values = np.eye(5, decoders.WIDTH, dtype="float32")[None, None]
    feed = {"input_ids": IDS[:, :1], "keys": values, "values": values, "heard": np.array([[0, 0, 1, 0, 0]])}
    changed = feed | {"values": values * np.float32([9, 9, 1, 9, 9])[:, None]}
    assert np.array_equal(*(ir.evaluate_module(entry, one)[0] for one in (feed, changed))) == masked


def _with_types(net, x):
    return net.Add(x, net.Unsqueeze(net.input("types", ("batch", "n")), [2]))


@pytest.mark.parametrize(
    ("model", "context", "message"),
    [
        (lambda: spelled_out_decoder(extra=_with_types), 8, "--constant types=0"),
        (spelled_out_decoder, decoders.POSITIONS + 1, "smaller context"),
        (builder_decoder, None, "--context"),
        (lambda: (net := Net()).model(net.Neg(net.input("x", (2,)))), 8, "needs a decoder"),
    ],
)
def test_refusals_name_the_remedy(model, context, message):
    with pytest.raises(offramp.OfframpError, match=message):
        import_onnx(model(), ImportOptions(context=context))


@pytest.mark.parametrize(("batch", "tokens", "room", "held"), [(2, 1, 7, [7, 3]), (1, 3, 9, [2]), (2, 4, 0, [0, 0])])
def test_group_query_attention_at_fixed_shapes(batch, tokens, room, held):
    net = Net()
    operands = [net.input(name, (batch, tokens, 16 * count)) for name, count in (("q", 4), ("k", 2), ("v", 2))]
    operands += [net.input(name, (batch, 2, room, 16)) if room else None for name in ("keys", "values")]
    lengths = np.int32(held) + tokens - 1, np.int32(max(held) + tokens)
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft", "outputs": 3}
    model = net.model(*net.GroupQueryAttention(*operands, *lengths, decoders.COS, decoders.SIN, **attributes))
    feed = net.feed()
    wanted, got = run_onnxruntime(model, feed), ir.evaluate_module(import_onnx(model, ImportOptions()), feed)
    assert sqnr_db(wanted[:1], got[:1]) > 90
    valid = min(held) + tokens
    assert sqnr_db(*([cache[:, :, :valid] for cache in results[1:]] for results in (wanted, got))) > 90


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), [[5, 6, 7], [0, 9, 2]], {}),
        ((2, 2, 3, 16), [4], {"interleaved": 1}),
        ((1, 3, 48), [[1, 2, 3]], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    net = Net()
    x = net.input("x", shape)
    model = net.model(
        net.RotaryEmbedding(x, positions, decoders.COS, decoders.SIN, domain="com.microsoft", **attributes)
    )
    feed = net.feed()
    assert sqnr_db(run_onnxruntime(model, feed), ir.evaluate_module(import_onnx(model, ImportOptions()), feed)) > 90


def _guarded(n, x):
    return n.Add(n.ReduceMean(n.Pow(x, 2.0), [-1]), 1e-3)


GAIN = np.linspace(1, 2, 8, dtype="float32")
RMS_NORMS = {
    "standard": lambda n, x: n.RMSNormalization(x, GAIN),
    "simplified": lambda n, x: n.SimplifiedLayerNormalization(x, GAIN),
    "skip": lambda n, x: n.SkipSimplifiedLayerNormalization(x, n.Neg(n.Abs(x)), GAIN, domain="com.microsoft"),
    "divided": lambda n, x: n.Div(x, n.Sqrt(_guarded(n, x))),
    "reciprocal": lambda n, x: n.Mul(n.Reciprocal(n.Sqrt(_guarded(n, x))), x),
    "power": lambda n, x: n.Mul(x, n.Pow(_guarded(n, x), -0.5)),
    "summed": lambda n, x: n.Div(x, n.Sqrt(n.Add(1e-3, n.Div(n.ReduceSum(n.Mul(x, x), [-1]), 8.0)))),
    "gain first": lambda n, x: n.Div(n.Mul(GAIN, x), n.Sqrt(_guarded(n, x))),
    "gain on the root": lambda n, x: n.Mul(x, n.Mul(n.Div(1.0, n.Sqrt(_guarded(n, x))), GAIN)),
}


@pytest.mark.parametrize("spelling", RMS_NORMS)
def test_rms_norm_is_one_operator(spelling):
    net = Net(opset=23)
    model = net.model(RMS_NORMS[spelling](net, net.input("x", (2, 3, 8))))
    module, feed = simplify(import_onnx(model, ImportOptions())), net.feed()
    ops = [node.op for node in module.main.nodes]
    assert "rms_normalize" in ops and "reduce" not in ops
    assert sqnr_db(run_onnxruntime(model, feed), ir.evaluate_module(module, feed)) > 90


@pytest.mark.parametrize("soc", ["am68a", "ethos-u65"])
def test_rms_norm_is_exported(tmp_path, soc):
    net = Net(opset=23)
    x = net.MatMul(net.input("x", (2, 3, 8)), net.weights(8, 8))
    path, feeds = net.save(tmp_path / "m.onnx", net.RMSNormalization(x, GAIN)), [net.feed() for _ in range(8)]
    offramp.export(path, tmp_path / "out", soc=soc, policy="coverage", calibration=feeds)
    if soc == "am68a":
        got = run_onnxruntime(tmp_path / "out" / "qdq.onnx", feeds[0])
        assert sqnr_db(run_onnxruntime(path, feeds[0]), got) > 25
    else:
        assert (tmp_path / "out" / "int8.tflite").exists()
