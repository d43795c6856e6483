import shutil

import pytest

from offramp.deploy.writer import write_bundle
from support.programs import FACTORS, split_program, summing_program


def _built(factory, program):
    folder = factory.mktemp("bundles") / "a bundle é"
    write_bundle(program, folder, {"labels": ["café", 'a "format_version": 9']})
    return folder


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return _built(tmp_path_factory, split_program())


@pytest.fixture(scope="session")
def other_bundle(tmp_path_factory):
    return _built(tmp_path_factory, split_program(FACTORS + 1))


@pytest.fixture(scope="session")
def summing_bundle(tmp_path_factory):
    return _built(tmp_path_factory, summing_program())


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "out")
