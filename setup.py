"""Installs the source folders at the repository's root as one package, `offramp`."""

from setuptools import find_packages, setup

SUBPACKAGES = ("ir", "frontends", "targets", "partitioner", "quantizer", "deploy", "exporters", "tasks", "analysis")
FOLDERS = {"offramp": "driver"} | {f"offramp.{folder}": folder for folder in SUBPACKAGES}
DATA = ("c", "cc", "h", "inc", "toml", "onnx", "npz", "html", "css", "js", "txt", "typed")

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder))],
    include_package_data=False,
    package_data={"": [f"**/*.{extension}" for extension in DATA]},
)
