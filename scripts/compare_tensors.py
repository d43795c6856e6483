#!/usr/bin/env python3
"""Compare one accelerator layer's quantized tensor with the float model's, as the vendor's script of this name does.

Prints the figures, and leaves a plot and both tensors in <artifacts_folder>/tempDir/. `offramp compare
<artifacts_folder>` lists every layer's place as tidl_<subgraph_id>:<layer_id>.
"""

import argparse
import subprocess
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts_folder", type=Path)
    parser.add_argument("subgraph_id", type=int)
    parser.add_argument("layer_id", type=int)
    parser.add_argument("input", nargs="?", help="an image or array; by default, a sample kept from calibration")
    args = parser.parse_args()
    subgraph, temp = f"tidl_{args.subgraph_id}", args.artifacts_folder / "tempDir"
    command = [sys.executable, "-m", "offramp", "compare", args.artifacts_folder, *filter(None, [args.input])]
    command += ["--layer", f"{subgraph}:{args.layer_id}", "--plot", temp / f"{subgraph}_{args.layer_id:03}.svg"]
    return subprocess.run([*command, "--dump", temp / "tensors"]).returncode


if __name__ == "__main__":
    sys.exit(main())
