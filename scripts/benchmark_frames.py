"""Times the preparation of a camera frame inside a bundle, beside two ways of doing it with OpenCV.

    python scripts/benchmark_frames.py [--frame 1920 1080] [--size 416] [--threads 1]

Each makes a model's input from an NV12 frame: normalised float32 with channels first, or uint8 with channels last.
OpenCV's usual way converts the whole frame and then resizes. Its fastest resizes the two planes first, which halves the
resolution of colour. A region has the frame's size, in a frame twice as wide and high. Needs opencv-python.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

import offramp

GREY = (114, 114, 114)


def make_frame(width: int, height: int) -> np.ndarray:
    """Smooth noise, since OpenCV's fastest way blurs colour and should still give nearly the same picture."""
    noise = np.random.default_rng(0).integers(40, 215, (height // 40, width // 40, 3), np.uint8)
    planes = cv2.cvtColor(cv2.resize(noise, (width, height)), cv2.COLOR_RGB2YUV_I420)
    return np.vstack([planes[:height], planes[height:].reshape(2, -1).T.reshape(-1, width)])


def to_tensor(rgb: np.ndarray, side: int, dtype: str) -> np.ndarray:
    rows, columns = side - rgb.shape[0], side - rgb.shape[1]
    if rows or columns:
        margins = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
        rgb = cv2.copyMakeBorder(rgb, *margins, cv2.BORDER_CONSTANT, value=GREY)
    return cv2.dnn.blobFromImage(rgb, 1 / 255) if dtype == "float32" else rgb[None]


def convert_then_resize(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), size)


def resize_then_convert(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    height = len(frame) * 2 // 3
    luma = cv2.resize(frame[:height], size)
    chroma = cv2.resize(frame[height:].reshape(height // 2, -1, 2), (size[0] // 2, size[1] // 2))
    return cv2.cvtColorTwoPlane(luma, chroma, cv2.COLOR_YUV2RGB_NV12)


def median_ms(contenders: dict[str, Callable[[], np.ndarray]], rounds: int) -> dict[str, float]:
    """The contenders take turns, so that a change in the machine's load falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, prepare in contenders.items():
            for _ in range(20):
                started = time.perf_counter()
                prepare()
                times[name].append(1e3 * (time.perf_counter() - started))
    return {name: statistics.median(spans) for name, spans in times.items()}


def compare(fit: str, dtype: str, arguments: argparse.Namespace) -> None:
    (width, height), side = arguments.frame, arguments.size
    frame, zoom = make_frame(width, height), side / max(width, height)
    size = (side, side) if fit == "stretch" else (round(width * zoom), round(height * zoom))
    g = offramp.Builder()
    shape, std = ((1, 3, side, side), 255) if dtype == "float32" else ((1, side, side, 3), 1)
    returns_its_input = g.build(g.parameter("image", shape, dtype))
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"preprocess": offramp.Preprocess(std=std, fit=fit), "frame": offramp.Frame("nv12", width, height)}
        offramp.compile(returns_its_input, folder, offload=False, **keywords)
        model = offramp.load(folder, threads=arguments.threads)
        keywords["frame"] = offramp.Frame("nv12", 2 * width, 2 * height)
        offramp.compile(returns_its_input, folder, offload=False, **keywords)
        cropping, larger = offramp.load(folder, threads=arguments.threads), make_frame(2 * width, 2 * height)

    def in_region(region: np.ndarray) -> np.ndarray:
        return cropping.run({"image": larger, "frame_region": region})[0]

    contenders = {
        "Offramp": lambda: model.run({"image": frame})[0],
        "OpenCV, convert then resize": lambda: to_tensor(convert_then_resize(frame, size), side, dtype),
    }
    if size[0] % 2 == size[1] % 2 == 0:
        contenders["OpenCV, resize then convert"] = lambda: to_tensor(resize_then_convert(frame, size), side, dtype)
    for name, angle in (("upright", 0), ("turned", 0.5)):
        region = np.float32([width, height, width, height, angle])
        contenders[f"Offramp, {name} region"] = partial(in_region, region)
    ours, times = contenders["Offramp"](), median_ms(contenders, arguments.rounds)
    print(f"NV12 {width}x{height} to {side}x{side} {dtype}, {fit}, threads: {arguments.threads}")
    for name, ms in times.items():
        difference = std * np.abs(contenders[name]().astype(float) - ours).max()
        differs = f"   differs by at most {difference:.0f} of 255" * name.startswith("OpenCV")
        print(f"  {name:28} {ms:7.3f} ms {ms / times['Offramp']:5.2f}x{differs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frame", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--size", type=int, default=416)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    cv2.setNumThreads(arguments.threads)
    for fit in ("stretch", "letterbox-centred"):
        for dtype in ("float32", "uint8"):
            compare(fit, dtype, arguments)


if __name__ == "__main__":
    main()
