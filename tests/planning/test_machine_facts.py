"""Reading limits from recorded /proc and /sys trees."""

import pytest

from batchllm import ResourceError
from batchllm.cli.doctor import machine_findings
from batchllm.planning.cpu import read_cpu
from batchllm.planning.gpus import visible_gpus
from batchllm.planning.machine import Machine
from batchllm.planning.memory import Ram, read_ram
from batchllm.sizing import GIB, MIB, Build, Gpu

V2 = {
    "proc/self/cgroup": "0::/slurm/job/step\n",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc/job\n3:memory:/docker/abc/job\n",
    "proc/self/mountinfo": (
        "1 0 0:1 /docker/abc /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    ),
}


@pytest.fixture
def tree(tmp_path):
    """Two NUMA nodes of 32 cores, with CPU n + 64 on the same core as CPU n."""

    def writing(files):
        system = "sys/devices/system"
        files = {
            f"{system}/cpu/online": "0-127",
            f"{system}/node/node0/cpulist": "0-31,64-95",
            f"{system}/node/node1/cpulist": "32-63,96-127",
            "proc/cpuinfo": "flags\t\t: fpu avx avx2\n",
            **{
                f"{system}/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 64},{n % 64 + 64}"
                for n in range(128)
            },
            **files,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return writing


def test_threads_count_physical_cores_within_the_affinity(tree):
    root = tree({})
    assert read_cpu(root, {}, set(range(128))).threads == 64
    cpu = read_cpu(root, {}, set(range(20, 44)))
    assert (cpu.threads, cpu.reason) == (24, "cpuset allows 24 of 128 CPUs")
    assert [len(node) for node in cpu.nodes] == [12, 12] and cpu.features == {"AVX", "AVX2"}
    assert read_cpu(root, {}, {0, 1, 64, 65}).threads == 2
    assert read_cpu(root, {"SLURM_CPUS_PER_TASK": "24"}, set(range(128))).threads == 24


@pytest.mark.parametrize(("quota", "threads"), [(250_000, 2), (30_000, 1)])
@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_quota_of_all_ancestors_is_rounded_down(tree, version, quota, threads):
    v1 = "sys/fs/cgroup/cpu,cpuacct"
    files = V2 | {
        "sys/fs/cgroup/slurm/cpu.max": f"{quota} 100000",
        "sys/fs/cgroup/slurm/job/cpu.max": "800000 100000",
        "sys/fs/cgroup/slurm/job/step/cpu.max": "max 100000",
    }
    if version == 1:
        files = V1_IN_A_CONTAINER | {
            f"{v1}/cpu.cfs_quota_us": str(quota),
            f"{v1}/job/cpu.cfs_quota_us": "-1",
        }
        files |= {f"{v1}/{folder}cpu.cfs_period_us": "100000" for folder in ("", "job/")}
    assert read_cpu(tree(files), {}, set(range(128))).threads == threads


@pytest.mark.parametrize(
    "files",
    [
        V2 | {
            "sys/fs/cgroup/slurm/job/memory.max": str(900 * MIB),
            "sys/fs/cgroup/slurm/job/memory.current": str(800 * MIB),
            "sys/fs/cgroup/slurm/job/memory.stat":
                f"active_file {MIB}\ninactive_file {699 * MIB}",
            "sys/fs/cgroup/slurm/job/step/memory.max": "max",
        },
        V1_IN_A_CONTAINER | {
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(900 * MIB),
            "sys/fs/cgroup/memory/memory.usage_in_bytes": str(800 * MIB),
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {700 * MIB}",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(2**63 - 4096),
        },
    ],
)  # fmt: skip
def test_memory_is_the_tightest_limit_and_page_cache_is_free(tree, files):
    root = tree(files)
    assert read_ram(None, root, {}).free == 800 * MIB
    slurm = {"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "7"}
    assert read_ram(None, root, slurm).reason == "Slurm grants 700 MiB"
    assert read_ram(600 * MIB, root, slurm).reason == "resources.memory is 600 MiB"


CARDS = [
    Gpu("", "slow", 1 * GIB, GIB, "GPU-aaaa-1"),
    Gpu("", "fast", 2 * GIB, 2 * GIB, "GPU-bbbb-2"),
    Gpu("", "slice", 3 * GIB, 3 * GIB, "MIG-cccc-3"),
]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, ["slow", "fast"]),
        ("", []),
        ("-1", []),
        ("1,0", ["fast", "slow"]),
        ("1,7,0", ["fast"]),
        ("GPU-bb", ["fast"]),
        ("MIG-cccc-3", ["slice"]),
    ],
)
def test_cuda_visible_devices(variable, expected):
    env = {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}
    visible = visible_gpus(Build("", ("CPU",), frozenset()), CARDS, env)
    assert [(gpu.description, gpu.name) for gpu in visible] == [(name, "") for name in expected]


def test_cards_are_matched_by_uuid_where_cuda_numbers_them_differently():
    build = Build("", ("CUDA",), frozenset(), (Gpu("CUDA0", "fast", 0, 0),), ("bbbb-2",))
    (gpu,) = visible_gpus(build, CARDS, {"CUDA_VISIBLE_DEVICES": "0"})
    assert (gpu.name, gpu.uuid, gpu.free) == ("CUDA0", "GPU-bbbb-2", 2 * GIB)


def test_cuda_without_nvml_is_still_used():
    card = Gpu("CUDA0", "fast", 5, 8)
    assert visible_gpus(Build("", ("CUDA",), frozenset(), (card,), ("bbbb-2",)), [], {}) == [card]


def test_other_back_ends_are_sized_from_ggmls_list():
    cards = (Gpu("Vulkan0", "built in", 9, 9, shares_ram=True), Gpu("Vulkan1", "Radeon", 5, 8))
    assert visible_gpus(Build("", ("Vulkan",), frozenset(), cards), [], {}) == [cards[1]]


def test_doctor_gives_the_fix_for_each_problem(tree):
    cpu = read_cpu(tree({}), {}, {0})
    bare = Machine(cpu, Ram(GIB, ""), Build("0.2.0", ("CPU",), frozenset()), (CARDS[0],))
    problems = [finding for finding in machine_findings(bare) if finding.verdict == "PROBLEM"]
    assert [finding.topic for finding in problems] == ["build", "instructions", "GPU"]
    assert all("pip install" in finding.text for finding in problems)


def test_a_worker_refuses_layers_that_landed_elsewhere():
    from batchllm.workers.loading import check_placement

    check_placement(["CPU", "CUDA0", "CUDA1"], {"CUDA0": 1, "CUDA1": 1})
    with pytest.raises(ResourceError, match="put them on"):
        check_placement(["CPU"] * 33, {"CUDA0": 33})
