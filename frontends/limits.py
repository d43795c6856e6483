"""How large a model may be. Each limit is far above real models, and is checked before anything is allocated."""

import math
from collections.abc import Sequence

from offramp.errors import OfframpError
from offramp.ir.make import MAX_RANK, MAX_TENSOR_BYTES

MAX_FILE_BYTES = 2**31 - 1  # neither protobuf nor FlatBuffers can address more
MAX_WEIGHT_BYTES = 2**33  # all weights together, external data included
MAX_NODES = 200_000  # after functions are expanded
MAX_NESTING = 24  # branches, loops and function calls inside each other


def check_tensor(name: str, shape: Sequence[int], itemsize: int) -> None:
    if len(shape) > MAX_RANK:
        raise OfframpError(f"the tensor {name!r} has {len(shape)} axes; the limit is {MAX_RANK}")
    if any(extent < 0 for extent in shape):
        raise OfframpError(f"the tensor {name!r} has the shape {list(shape)}, with a negative extent")
    if (size := math.prod(max(int(extent), 1) for extent in shape) * itemsize) > MAX_TENSOR_BYTES:
        raise OfframpError(f"the tensor {name!r} {list(shape)} needs {size / 2**30:.1f} GiB; the limit is 2 GiB")


def check_weight_bytes(size: int) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise OfframpError(f"the model's weights take over {MAX_WEIGHT_BYTES // 2**30} GiB, which is the limit")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise OfframpError(f"the model has over {MAX_NODES:,} nodes, which is the limit")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise OfframpError(f"the model nests branches, loops or functions over {MAX_NESTING} deep, which is the limit")
