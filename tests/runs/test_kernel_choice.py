"""Our CPU kernels as a user meets them: in the plan, in the cache folder, and turned off."""

import json
import os
from pathlib import Path

import psutil
import pytest
from ggml_graphs import WITH_PRODUCTS, needs_products
from project import prompts

from batchllm.workers import kernel_cache

pytestmark = needs_products
ANY_JOB_REPAYS = "import batchllm.planning.kernels as k; k._repays = lambda plan: True\n"


def plan_of(project, *arguments):
    return json.loads(project.cli("plan", "--json", *arguments).stdout)["models"][0]


def test_the_plan_names_the_kernels_and_a_ten_row_job_packs_nothing(project, smol):
    project.set(models=smol, max_tokens=100).write(prompts(200))
    ours, plain = plan_of(project), plan_of(project, "--set", "resources.kernels=ggml")
    assert (ours["kernels"]["instructions"], plain["kernels"]) == (WITH_PRODUCTS[0], "ggml")
    assert f"our kernels for {WITH_PRODUCTS[0]}" in project.cli("plan").stdout
    each = (ours["memory"][0]["weights"] - os.path.getsize(smol)) / len(ours["workers"])
    assert each == pytest.approx(135e6 * ours["kernels"]["bits"] / 8, rel=0.1)
    assert plan_of(project.write(prompts(10)))["kernels"] == "ggml"


@pytest.mark.slow
def test_runs_repeat_exactly_stay_within_the_plan_and_resume_under_ggml(project, smol):
    project.set(models=smol, max_tokens=16, logprobs=0, resources={"workers": 1})
    project.write(prompts(100))
    plan = plan_of(project)
    process, peak = project.start("run", "--quiet"), 0
    while process.poll() is None:
        try:
            workers = project.workers(process)
            peak = max([peak, *(worker.memory_info().rss for worker in workers)])
        except psutil.Error:
            continue
    assert process.communicate()[1] == "" and process.returncode == 0
    first = project.column("logprobs")
    assert plan["kernels"]["bits"] and 0.7 < peak / plan["memory"][0]["total"] < 1.15
    assert "Nothing to compute" in project.cli("run", "--set", "resources.kernels=ggml").stderr
    project.set(output="again").output = project.folder / "again"
    project.cli()
    assert project.column("logprobs") == first


def test_a_compiler_that_fails_costs_only_speed(project):
    project.env["BATCHLLM_CACHE"] = str(project.folder / "cache")
    project.write(prompts(20)).inject(ANY_JOB_REPAYS + "import sys; sys.modules['numba'] = None")
    assert "could not compile the CPU kernels" in project.cli().stderr
    assert project.history()[0]["models"][0]["plan"]["reasons"][-1].startswith("ggml's")
    assert project.column("error") == [None] * 20


def test_kernels_that_cannot_be_loaded_name_the_way_out(project):
    kernel_cache.kernel_code(WITH_PRODUCTS[0])
    broken = "import sys; sys.modules['llvmlite.binding'] = None"
    project.write(prompts(2)).inject(ANY_JOB_REPAYS + broken)
    assert "kernels: ggml" in project.cli(code=2).stderr


def test_only_a_whole_file_of_ones_own_is_run(tmp_path, monkeypatch):
    codes = (b"code %d" % number for number in range(9))
    monkeypatch.setattr(kernel_cache, "compile_kernels", lambda _: next(codes))
    monkeypatch.setenv("BATCHLLM_CACHE", str(tmp_path))
    assert kernel_cache.kernel_code("AVX2") == kernel_cache.kernel_code("AVX2") == b"code 0"
    (path,) = Path(tmp_path, "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert kernel_cache.kernel_code("AVX2") == kernel_cache.kernel_code("AVX2") == b"code 1"
    monkeypatch.setenv("BATCHLLM_CACHE", str(path))  # a file, so nothing can be written
    assert kernel_cache.kernel_code("AVX2") == b"code 2"
    if os.getuid() == 0:
        monkeypatch.setenv("BATCHLLM_CACHE", str(tmp_path))
        os.chown(path, 1234, -1)
        assert kernel_cache.kernel_code("AVX2") == b"code 3"
