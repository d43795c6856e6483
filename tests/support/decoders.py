"""Tiny seeded decoders in the two forms that exporters write, and ONNX Runtime as their oracle."""

import numpy as np

from support.onnx_models import Net, onnxruntime_session

VOCABULARY, HEADS, GROUPS, DEPTH, POSITIONS = 23, 6, 2, 16, 80
WIDTH, END = HEADS * DEPTH, 2**63 - 1
_ANGLES = np.outer(np.arange(POSITIONS), 100.0 ** -np.linspace(0, 1, DEPTH // 2))
COS, SIN = np.cos(_ANGLES).astype("float32"), np.sin(_ANGLES).astype("float32")


def _ports(net, layer, depth=DEPTH):
    pasts = [
        net.input(f"past_key_values.{layer}.{kind}", ("batch", GROUPS, "past", depth)) for kind in ("key", "value")
    ]
    return pasts, [f"present.{layer}.{kind}" for kind in ("key", "value")]


def _linear(net, x, count):
    return net.MatMul(x, net.constant(net.rng.normal(size=(WIDTH, count)) / WIDTH**0.5, "float32"))


def _start(net):
    ids, mask = net.input("input_ids", ("batch", "n"), "int64"), net.input("attention_mask", ("batch", "all"), "int64")
    return net.Gather(net.constant(net.rng.normal(size=(VOCABULARY, WIDTH)), "float32"), ids), mask


def _finish(net, x, outputs):
    return net.model(net.MatMul(x, net.weights(WIDTH, VOCABULARY), outputs=["logits"]), *outputs)


def builder_decoder(**attributes):
    """As ONNX Runtime's model builder writes one."""
    net, outputs = Net(opset=21), []
    x, mask = _start(net)
    last = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), [1]), to=6)
    total, tables = net.Cast(net.Gather(net.Shape(mask), 1), to=6), (net.constant(COS), net.constant(SIN))
    for layer in range(2):
        pasts, presents = _ports(net, layer, "depth")
        packed = _linear(
            net, net.SimplifiedLayerNormalization(x, np.ones(WIDTH, "float32")), WIDTH + 2 * GROUPS * DEPTH
        )
        attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, "domain": "com.microsoft"}
        names = [f"blend{layer}", *presents]
        blend, *_ = net.GroupQueryAttention(
            packed, None, None, *pasts, last, total, *tables, outputs=names, **attributes
        )
        x, outputs = net.Add(x, _linear(net, blend, WIDTH)), outputs + presents
    return _finish(net, x, outputs)


def spelled_out_decoder(position_ids=True, extra=lambda net, x: x):
    """As Hugging Face's exporter writes one. Without `position_ids`, positions follow from the length of the past.

    `extra` may add layers before the last.
    """
    net, outputs = Net(opset=18), []
    x, mask = _start(net)
    total, count = (net.Gather(net.Shape(tensor), 1) for tensor in (mask, x))
    slots = net.Range(net.Sub(total, count), total, 1)
    positions = net.input("position_ids", ("batch", "n"), "int64") if position_ids else slots
    x = net.Add(x, net.Gather(net.constant(net.rng.normal(size=(POSITIONS, WIDTH)), "float32"), positions))
    seen = net.And(net.LessOrEqual(net.Range(0, total, 1), net.Unsqueeze(slots, [1])), net.Cast(mask, to=9))
    bias = net.Where(seen, 0.0, float(np.finfo("float32").min))

    def heads(x, count):
        return net.Transpose(net.Reshape(_linear(net, x, count * DEPTH), [0, 0, count, DEPTH]), perm=[0, 2, 1, 3])

    for layer in range(2):
        pasts, presents = _ports(net, layer)
        caches = [
            net.Concat(past, heads(x, GROUPS), axis=2, outputs=[name])
            for past, name in zip(pasts, presents, strict=True)
        ]
        keys, values = (
            net.Reshape(net.Expand(net.Unsqueeze(cache, [2]), [1, 1, HEADS // GROUPS, 1, 1]), [1, HEADS, -1, DEPTH])
            for cache in caches
        )
        scores = net.MatMul(net.Mul(heads(x, HEADS), 0.5), net.Mul(net.Transpose(keys, perm=[0, 1, 3, 2]), 0.5))
        blend = net.Transpose(net.MatMul(net.Softmax(net.Add(bias, scores)), values), perm=[0, 2, 1, 3])
        x, outputs = net.Add(x, _linear(net, net.Reshape(blend, [0, 0, WIDTH]), WIDTH)), outputs + presents
    return _finish(net, extra(net, x), outputs)


def reference_logits(model, ids):
    """For each token, from one run over them all."""
    session = onnxruntime_session(model)
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    empty = np.zeros((1, GROUPS, 0, DEPTH), "float32")
    return session.run(["logits"], {port.name: given.get(port.name, empty) for port in session.get_inputs()})[0]
