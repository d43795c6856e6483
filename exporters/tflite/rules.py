"""The rules of a TFLite file that is for no particular chip, in the form of a SoC's description."""

from offramp.targets.soc import Limits, Soc, load_soc

_ETHOS = load_soc("ethos-u65")  # its numerics are TFLite's quantization specification

# The layers that have integer kernels. TFLite Micro has none for an exponential or a logarithm.
LITERT = Soc(
    "litert",
    _ETHOS.numerics,
    Limits(
        operators=(*(name for name in _ETHOS.limits.operators if name not in ("exp", "log")), "argmin", "gather"),
        activations=_ETHOS.limits.activations,
        only_8_bit=("argmax", "argmin", "reduce_sum", "elu", "gelu", "gelu_tanh"),
        unit_elu=True,
    ),
    ("tflite",),
)
