"""The last step of a compile: run the new bundle against the source model, before it replaces the previous one."""

from pathlib import Path

from offramp.analysis.compare.layers import LayerComparison, Pair
from offramp.analysis.report import Fidelity, Validation
from offramp.analysis.verdict import Build, Judge
from offramp.deploy.emulation import runs_natively
from offramp.deploy.loader.model import load
from offramp.ir import Array, Module
from offramp.targets.layers.small_weights import evaluate_with_rounding
from offramp.tasks.data.samples import Feed
from offramp.tasks.scoring import model_runner

_MOST_TAPPED = 2**26  # elements of all layers together; comparing them holds several float copies at once


def layers_fit_in_memory(built: Module) -> bool:
    return sum(value.size for node in built.main.walk() if not node.bodies for value in node.outputs) <= _MOST_TAPPED


def verify_bundle(
    folder: Path, built: Module, judge: Judge, validation: Validation | None, by_layer: Feed | None
) -> tuple[Fidelity, list[Pair]]:
    """The verdict, and each layer against the source's on the sample `by_layer`.

    `built` is what the code was generated from. NumPy evaluates it in place of a bundle for another CPU.
    """
    if not runs_natively(folder):
        method = "the bundle is for another CPU and was not run; NumPy evaluated its graph"
        return judge.verdict(Build.evaluated(method, built, judge.starts, evaluate_with_rounding), validation), []
    with load(folder) as model:

        def layers(feed: Feed) -> dict[str, Array]:
            model.reset()
            taps = model.tap(feed)
            return {tap.label.name: tap.restored() for tap in taps if tap.label}

        verdict = judge.verdict(
            Build("ran the bundle", built.is_quantized, model_runner(model, starts=judge.starts), layers), validation
        )
        model.reset()
        return verdict, LayerComparison(judge.source).add(by_layer, model.tap(by_layer)) if by_layer else []
