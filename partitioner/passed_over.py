"""Explains the nodes that may be offloaded, and that the policy has left on the CPU all the same."""

import functools

from offramp.ir import Node
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.placement import Placement, anchors, live_inputs
from offramp.partitioner.regions import first_placement
from offramp.targets.soc import Soc


def passed_over(placement: Placement, policy: str, soc: Soc) -> dict[Node, Fallback]:
    problem = placement.problem
    left = [node for node in problem.on_accelerator if placement.segment[node] % 2 == 0]
    if not left:
        return {}
    first = first_placement(problem)  # where each node would be if everything were offloaded
    kept = {first.segment[node] for members in placement.subgraphs.values() for node in members}
    is_full = len(placement.subgraphs) >= problem.max_subgraphs

    @functools.cache
    def saved_ms(segment: int) -> float:
        mark, before = first.mark(), first.ms
        first.move_all(dict.fromkeys(first.members(segment), segment + 1))
        after = first.ms
        first.undo(mark)
        return after - before

    def reason(node: Node) -> Fallback:
        segment = first.segment[node]
        if segment % 2 == 0 and (inputs := len(live_inputs(node))) > problem.max_ports:
            ports = f"it has {inputs} inputs, and a subgraph has at most {problem.max_ports}"
            return Fallback("ports", ports, "join its inputs in smaller groups")
        if segment % 2 == 0 and not anchors(node):
            return Fallback(
                "no-compute", "it only moves or sorts data, and no offloaded layer that computes is next to it"
            )
        if policy == "coverage" or (is_full and segment not in kept and saved_ms(segment) > 0):
            count = f"the model would need {len(first.subgraphs)} subgraphs, and the limit is {problem.max_subgraphs}"
            return Fallback("max-subgraphs", count, "raise max_subgraphs, or remove the fallbacks that split it")
        if not soc.can_estimate:
            cost = "converting its tensors to integers and back would cost more than it saves"
        elif segment in kept:
            cost = f"it is estimated at {problem.on_cpu[node]:.3f} ms on the CPU, and moving it over gains nothing"
        else:
            cost = f"a subgraph for it would lose an estimated {-saved_ms(segment):.3f} ms"
        return Fallback("cost", cost, 'use policy "coverage" to offload it all the same')

    return {node: reason(node) for node in left}
