from offramp import ir
from offramp.ir import builder as b
from offramp.ir import control
from support.graphs import numbers, ops, simplified, tensor


def layer_function():
    x, weights = tensor(2, 4), tensor(4, 4)
    return ir.Function("layer", [x, weights], [b.activate(b.dense(x, weights) * 2, ir.RELU)])


def test_an_earlier_partition_is_undone():
    x = tensor(2, 4)
    assert ops(simplified(x, *control.call(layer_function(), [x, numbers(4, 4)], "accelerator"))) == "dense:clip"


def test_a_call_on_the_cpu_stays_whole_and_gets_its_constants():
    x = tensor(2, 4)
    (call,) = simplified(x, *control.call(layer_function(), [x, numbers(4, 4)])).nodes
    assert (call.inputs, ops(call.attrs["function"])) == ((x,), "dense:clip")


def test_weights_that_a_loop_only_passes_on_reach_its_body():
    def body(count, weights, y, unread):
        return [count + 1, weights, b.activate(b.dense(y, weights) + 1, ir.RELU), unread]

    x, other = tensor(2, 4), tensor(3)
    results = control.while_loop(lambda count, *_: count < 3, body, [ir.constant(0), numbers(4, 4), x, other])
    function = simplified([x, other], *results)
    (loop,) = function.nodes
    assert (len(loop.inputs), ops(loop.attrs["body"])) == (2, "add dense:clip")
    assert function.results[1].is_constant
    assert function.results[3] is other


def test_values_that_a_loop_swaps_are_still_carried():
    initial = [ir.constant(0), ir.constant(1.0), x := tensor()]
    results = control.while_loop(lambda count, *_: count < 3, lambda count, p, q: [count + 1, q, p], initial)
    assert len(simplified(x, *results).nodes[0].outputs) == 3


def test_a_flag_that_becomes_constant_picks_its_branch():
    flag, y = tensor(dtype="bool"), tensor(4)
    chooser = ir.Function("chooser", [flag, y], control.cond(flag, lambda: [-y], lambda: [y * y]))
    x = tensor(4)
    assert ops(simplified(x, *control.call(chooser, [ir.constant(False), x], "accelerator"))) == "mul"


def test_branches_are_simplified():
    x = tensor(4)
    flag = b.reduce("sum", x) > 0
    function = simplified(x, *control.cond(flag, lambda: [x * b.activate(x, "sigmoid")], lambda: [x + 0]))
    assert [ops(body) for body in function.nodes[-1].bodies] == ["activation:silu", ""]
