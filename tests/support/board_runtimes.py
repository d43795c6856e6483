"""Runs TFLite files in the runtimes that boards have: tflite-runtime 2.14 and TFLite Micro.

The first needs NumPy 1, so both live in a small environment of their own, which `make test` puts inside ours. Run as a
script there, this file serves one request after another.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON = Path(sys.prefix, "tflite-runtimes", "bin", "python")
INSTALLED = any(PYTHON.parents[1].glob("lib/*/site-packages/tflite_micro"))
RUNTIMES = ("tflite-runtime", "tflite-micro")


class Refused(Exception):
    """With what the runtime printed."""


def run_on_board(runtime, content, inputs):
    """The stored outputs for these stored inputs."""
    server = _server()
    pickle.dump((runtime, content, inputs), server.stdin)
    server.stdin.flush()
    outputs = pickle.load(server.stdout)
    if isinstance(outputs, str):
        raise Refused(f"{runtime}: {outputs}")
    return outputs


@functools.cache
def _server():
    server = subprocess.Popen([PYTHON, "-I", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


def _in_tflite_runtime(content, inputs):
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    for port, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], values)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def _in_tflite_micro(content, inputs):
    interpreter = micro.Interpreter.from_bytes(content, arena_size=1 << 26)
    for slot, values in enumerate(inputs):
        interpreter.set_input(values, slot)
    interpreter.invoke()
    return [interpreter.get_output(slot) for slot in range(Model.GetRootAs(content).Subgraphs(0).OutputsLength())]


def _serve():
    """Each file runs in a child process, since a kernel may abort."""
    runners = dict(zip(RUNTIMES, (_in_tflite_runtime, _in_tflite_micro), strict=True))
    while sys.stdin.buffer.peek(1):
        runtime, content, inputs = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
            if not (child := os.fork()):
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
                try:
                    os.write(answer.fileno(), pickle.dumps(runners[runtime](content, inputs)))
                except (RuntimeError, ValueError) as error:
                    os.write(2, str(error).encode())
                    os._exit(1)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            answer.seek(0)
            log.seek(0)
            sys.stdout.buffer.write(
                pickle.dumps(f"status {status}: {log.read().decode()}") if status else answer.read()
            )
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    from tflite_micro.python.tflite_micro import runtime as micro
    from tflite_micro.tensorflow.lite.micro.python.schema_py_generated import Model
    from tflite_runtime.interpreter import Interpreter

    _serve()
