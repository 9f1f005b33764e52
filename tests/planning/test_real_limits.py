"""The planner and the workers in real cgroups, and with hardware faults injected."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from faults import WHILE_LOADING
from project import COMMAND, prompts, wait_for

FAKE_NVML = """
import sys, types
nvml = sys.modules["pynvml"] = types.ModuleType("pynvml")
nvml.NVMLError = KeyError
nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
nvml.nvmlDeviceGetCount = lambda: 1
nvml.nvmlDeviceGetHandleByIndex = nvml.nvmlDeviceGetMaxMigDeviceCount = lambda handle: 0
nvml.nvmlDeviceGetName = lambda handle: "NVIDIA L20"
nvml.nvmlDeviceGetUUID = lambda handle: "GPU-1"
nvml.nvmlDeviceGetCudaComputeCapability = lambda handle: (8, 9)
nvml.nvmlDeviceGetMemoryInfo = lambda handle: types.SimpleNamespace(free=44 << 30, total=44 << 30)
"""


@contextmanager
def cgroup(controller, version_1, version_2):
    """Yields a command prefix that runs in a new cgroup, and the cgroup's folder."""
    own = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    name = next((name for name in own if controller in name.split(",")), "")
    folder = Path(
        "/sys/fs/cgroup", name, own[name].lstrip("/") if name else "", f"batchllm-{os.getpid()}"
    )
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("making a cgroup needs root")
    try:
        file, value = version_1 if name else version_2
        if not (folder / file).exists():
            pytest.skip(f"the {controller} controller is not delegated")
        (folder / file).write_text(value)
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"], folder
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def workers_of(project, **options):
    return json.loads(project.cli("plan", "--json", **options).stdout)["models"][0]["workers"]


def test_a_one_cpu_quota_gives_one_thread(project):
    with cgroup("cpu", ("cpu.cfs_quota_us", "100000"), ("cpu.max", "100000 100000")) as (prefix, _):
        assert [w["threads"] for w in workers_of(project.write(prompts(100)), prefix=prefix)] == [1]


def test_a_600_mb_limit_gives_fewer_slots_and_no_kill(project, smol):
    project.set(models=smol, max_tokens=400, stop=" ").write(prompts(128))
    unlimited = sum(worker["slots"] for worker in workers_of(project))
    with cgroup("memory", ("memory.limit_in_bytes", "600M"), ("memory.max", "600M")) as (
        prefix,
        folder,
    ):
        assert "SIGKILL" not in project.cli(prefix=prefix).stderr
        events = [folder / name for name in ("memory.oom_control", "memory.events")]
        assert "oom_kill 0" in next(path for path in events if path.exists()).read_text()
    planned = project.history()[0]["models"][0]["plan"]["workers"]
    assert sum(worker["slots"] for worker in planned) < unlimited
    assert len(project.rows()) == 128


def test_a_model_that_cannot_fit_is_refused_before_loading(project, smol):
    project.set(models=smol, resources={"memory": "200M"}).write(prompts(1))
    assert "GiB of RAM short" in project.cli(code=2).stderr
    assert not list(project.state.glob("logs/*-0.log"))


def test_a_visible_gpu_that_the_library_cannot_use(project):
    project.write(prompts(2)).inject(FAKE_NVML)
    project.env["CUDA_VISIBLE_DEVICES"] = "GPU-1"
    message = project.cli(code=2).stderr
    assert "NVIDIA L20" in message and "GGML_CUDA=ON" in message and "device: cpu" in message
    doctor = subprocess.run(
        [*COMMAND, "doctor"],
        env=os.environ | project.env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert doctor.returncode == 1 and "GGML_CUDA=ON" in doctor.stdout
    project.cli("run", "--set", "resources.device=cpu")


def test_an_illegal_instruction_gives_one_message_and_no_failed_row(project):
    project.write(prompts(4)).inject(WHILE_LOADING.format("os.kill(os.getpid(), signal.SIGILL)"))
    message = project.cli(code=2).stderr
    assert message.count("GGML_NATIVE=OFF") == 1 and "Replacing" not in message
    assert project.logged() == 0


def test_memory_taken_since_the_plan_means_a_new_plan_with_fewer_slots(project):
    fault = "if len(self._slot_ids) > 2: raise MemoryError('cudaMalloc failed')"
    project.write(prompts(8)).inject(WHILE_LOADING.format(fault))
    assert "Planning again with fewer slots" in project.cli().stderr
    assert project.history()[0]["models"][0]["plan"]["workers"][0]["slots"] == 2
    assert project.column("error") == [None] * 8


def test_slow_loading_shows_progress_and_trips_no_watchdog(project):
    impatient = "import batchllm.workers.watchdog as w; w.IDLE_SECONDS = w.BUSY_SECONDS = 1\n"
    project.write(prompts(2)).inject(impatient + WHILE_LOADING.format("time.sleep(5.5)"))
    message = project.cli().stderr
    assert "loading the model" in message and "Replacing" not in message


def test_widened_weights_are_the_same_model(project, smol):
    project.set(models=smol, max_tokens=3).write([{"prompt": "The capital of France is"}])
    project.inject(  # as if this were a GPU
        "import batchllm.planning.planner as p, batchllm.planning.widening as w\n"
        "p._with_kernels = lambda plan: p._widened(plan, [])\n"
        "w._wider_format, w._TOKENS_TO_REPAY_MAKING, w._MIN_SLOTS = lambda plan: 'F16', 0, 1"
    )
    project.env["BATCHLLM_CACHE"] = str(cache := project.folder / "cache")
    cache.mkdir()
    (cache / "widened").touch()  # so the copy cannot be written
    assert "weights as they are" in project.cli("run", "--set", "output=fallback").stderr
    (cache / "widened").unlink()
    assert "widened from Q8_0" in project.cli().stderr
    assert " f16:" in next(project.state.glob("logs/*-0.log")).read_text()
    assert project.column("output") == ["The capital of"]
    assert "Nothing to compute" in project.cli("run", "--set", "resources.weights=file").stderr


@pytest.mark.parametrize("fits_alone", [True, False])
def test_a_row_too_long_for_the_first_plan_gets_a_second(project, fits_alone):
    tight = f"""
from dataclasses import replace
import batchllm.planning.planner as planner
plan = planner._plan
def within_256_cells(problem, gpus):
    if problem.shape.longest <= 256:
        return plan(replace(problem, shape=replace(problem.shape, ceiling=0), slot_cap=2), gpus)
    return plan(problem, gpus) if {fits_alone} and problem.shape.requests == 1 else None
planner._plan = within_256_cells
"""
    project.write([*prompts(5), {"prompt": "x" * 400}]).inject(tight)
    assert "second pass" in project.cli(code=0 if fits_alone else 3).stderr
    *others, last = project.column("error")
    assert others == [None] * 5 and (last is None if fits_alone else "memory allows 256" in last)
