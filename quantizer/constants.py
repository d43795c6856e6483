"""The constants that were chosen by their effect on a few real models, which docs/accuracy.md also scores."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FittedConstants:
    # MobileNetV2, which lost 6 dB on held-out images when gains trusted the calibration maxima. These lengthen the
    # tail that a channel is expected to have.
    neighbours_share: float = 0.3  # of the median channel's tail
    few_rows_share: float = 0.3  # of the tensor's extreme, over the square root of the rows seen
    few_samples_share: float = 0.12  # of the tensor's extreme, over the square of the samples seen
    # MobileNetV2. A channel that stays this many tail scales below a ReLU6's ceiling is taken never to reach it.
    # With one scale for all weights, equalization gains more, so a smaller margin is worth the risk.
    ceiling_margin_per_channel: float = 16
    ceiling_margin_per_tensor: float = 6
    # ResNet-18, whose class detectors hardly fire in calibration: room for them gained its logits 9 dB.
    strong_channel: float = 0.85  # the quantile of a tensor's channels that a rare one may yet reach
    # YOLOX-nano, which lost 3 dB at a power of 3, when channels that merely have long tails got that room too.
    rarity_power: float = 6
    # YOLO26n, whose boxes gain nothing from more, while its scores lose.
    largest_boost: float = 100  # of one output's share of the error, when outputs are balanced
    # DINOv2-small and ViT-B. The error that widening must remove to be worth doubling the time. It is higher for an
    # accelerator, whose tools may not import 16-bit tensors, and which users choose for speed.
    price_on_cpu: float = 0.03
    price_on_accelerator: float = 0.1
    weight_noise_share: float = 0.5  # of the weights' rounding noise, what is left after layers are fitted


FITTED = FittedConstants()
