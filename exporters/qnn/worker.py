"""The process in which Qualcomm's compiler and emulator run. `emulator.py` starts it, and it imports nothing of ours.

Each request on standard input is a pickled method's name and its arguments. Each reply is a failure or a result.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import onnxruntime_qnn


class _Worker:
    def __init__(self) -> None:
        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(4)
        onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
        self._devices = [one for one in onnxruntime.get_ep_devices() if one.ep_name == onnxruntime_qnn.EP_NAME]

    def _open(self, model: bytes, provider: dict[str, str], settings: dict[str, str]) -> None:
        self._session = None  # frees the last model first
        options = onnxruntime.SessionOptions()
        for key, value in settings.items():
            options.add_session_config_entry(key, value)
        options.add_provider_for_devices(self._devices, provider | {"backend_path": onnxruntime_qnn.get_qnn_htp_path()})
        # With its fallback, ONNX Runtime would answer a failure of the provider by running all on the CPU.
        self._session = onnxruntime.InferenceSession(model, options, enable_fallback=False)

    def load(self, model: bytes, provider: dict[str, str]) -> None:
        self._open(model, provider, {"session.x64quantprecision": "1"})  # without VNNI, the CPU's kernels saturate

    def compile(self, model: bytes, provider: dict[str, str], name: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "context.onnx")
            context = {"enable": "1", "embed_mode": "1", "file_path": str(path), "node_name_prefix": name}
            self._open(model, provider, {f"ep.context_{key}": value for key, value in context.items()})
            return path.read_bytes() if path.exists() else None

    def run(self, feed: dict[str, Any]) -> Any:
        assert self._session
        return self._session.run(None, feed)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the compiler prints its progress
    worker = _Worker()
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = None, getattr(worker, method)(*arguments)
        except Exception as error:  # ONNX Runtime's errors share no other base
            reply = str(error), None  # type: ignore[assignment]
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
