import compileall
import os

import pytest
from hypothesis import settings
from project import MINILM, SMOL, Project
from s3_server import s3  # noqa: F401
from tiny_models import random_model

import batchllm
from batchllm.inputs.remote import limit_hub_timeout

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile the package again.
compileall.compile_dir(batchllm.__path__[0], quiet=1)
limit_hub_timeout()  # for the reference libraries


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """A model cache of its own, so that conversion is tested, and the CPU even beside a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHLLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("models") / "tiny.gguf")


def path_of(folder, **job):
    (folder / "rows.txt").write_text("Hello\n")
    job |= {"inputs": folder / "rows.txt", "output": folder / "out"}
    return batchllm.plan(job)["models"][0]["path"]


@pytest.fixture(scope="session")
def smol(tmp_path_factory, isolated_environment):
    """The path of the real model, at Q8_0."""
    return path_of(tmp_path_factory.mktemp("smol"), models=f"{SMOL}:Q8_0")


@pytest.fixture(scope="session")
def minilm(tmp_path_factory, isolated_environment):
    return path_of(tmp_path_factory.mktemp("minilm"), models=MINILM, task="embed")


@pytest.fixture
def project(tmp_path, tiny):
    made = Project(tmp_path, tiny)
    yield made
    made.close()
