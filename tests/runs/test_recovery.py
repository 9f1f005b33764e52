"""Real signals, kills, crashes and full disks."""

import os
import signal
import subprocess
import time

import chaos
import psutil
import pytest
from faults import IN_A_STEP, SLOW
from ggml_graphs import needs_products
from project import is_gone, prompts, wait_for

import batchllm

pytestmark = pytest.mark.slow


@pytest.fixture
def long_job(project):
    project.set(resources={"slots": 4, "workers": 1}, checkpoint_seconds=0.3).write(prompts(600))
    project.inject(SLOW)
    return project


def finish(project, rows=600):
    logged = project.logged()
    assert project.run().rows == rows - logged
    assert project.column("id") == list(range(rows))
    assert project.column("error") == [None] * rows


@pytest.mark.parametrize(
    ("name", "send"), [("SIGTERM", os.kill), ("SIGINT", os.killpg), ("SIGUSR1", "everyone")]
)
def test_a_signal_ends_in_a_checkpoint_and_exit_75(long_job, name, send):
    process = long_job.set(checkpoint_seconds=600).start()
    wait_for(lambda: list(long_job.state.glob("progress/*.json")))
    assert batchllm.status(long_job.job).running
    workers = psutil.Process(process.pid).children()
    for pid in [w.pid for w in workers if send == "everyone"] + [process.pid]:
        (os.kill if send == "everyone" else send)(pid, getattr(signal, name))
    message = process.communicate(timeout=30)[1]
    assert (process.returncode, f"Stopped by {name}" in message) == (75, True)
    assert all(map(is_gone, workers)) and not (long_job.output / "results.parquet").exists()
    assert 0 < len(batchllm.results(long_job.job)) == long_job.history()[0]["rows"]
    finish(long_job)


def test_a_signal_during_loading(project):
    project.write(prompts(2)).inject(IN_A_STEP.format("time.sleep(600)"))
    process = project.start()
    (worker,) = wait_for(lambda: project.workers(process))
    process.terminate()
    assert process.wait(30) == 75 and is_gone(worker)


def test_a_second_ctrl_c_stops_at_once(long_job):
    stuck = "\nelse:\n    import batchllm.store.answer_log as a\n"
    stuck += "    a.AnswerLog.append = lambda *_: (print('stuck', flush=True), time.sleep(600))\n"
    long_job.inject(SLOW + stuck)
    process = long_job.start()
    assert process.stdout.readline() == "stuck\n"
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 75


def test_max_time_checkpoints_and_publishes_in_silence(long_job):
    assert (
        long_job.write(prompts(5000)).cli("run", "--max-time", "6s", "--quiet", code=75).stderr
        == ""
    )
    assert 0 < len(long_job.rows()) == long_job.logged() < 5000


def test_workers_exit_with_a_killed_parent_whose_lock_then_blocks_nothing(long_job):
    process = long_job.start()
    wait_for(long_job.parts)
    assert "Another run" in long_job.cli(code=75).stderr
    (worker,) = long_job.workers(process)
    process.kill()
    process.wait()
    wait_for(lambda: is_gone(worker), 10)
    finish(long_job)
    assert not list(long_job.state.glob("scratch/*"))


def test_locks_need_no_flock_and_a_dead_hosts_claim_runs_out(long_job):
    no_flock = "import errno, fcntl\ndef refuse(*_): raise OSError(errno.ENOLCK, 'no locks')\n"
    long_job.inject(no_flock + "fcntl.flock = fcntl.lockf = refuse\n" + SLOW)
    process = long_job.start()
    wait_for(long_job.parts)
    long_job.cli(code=75)
    process.kill()
    process.wait()
    claim = long_job.state / "locks/run-0-of-1.lock"
    claim.write_text(claim.read_text().replace("host=", "host=another-"))
    long_job.cli(code=75)
    os.utime(claim, (time.time() - 60,) * 2)
    finish(long_job)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_hung_worker_is_replaced(long_job, how):
    long_job.write(prompts(150)).inject(
        "import batchllm.workers.watchdog as w; w.IDLE_SECONDS = 1\n" + SLOW
    )
    process = long_job.start()
    wait_for(long_job.parts)
    long_job.workers(process)[0].send_signal(how)
    assert "Replacing it" in process.communicate(timeout=120)[1]
    assert (process.returncode, long_job.logged()) == (0, 150)
    finish(long_job, 150)


def test_a_row_that_crashes_native_code_fails_alone(project):
    project.write(prompts(14)).inject(IN_A_STEP.format("if b'row 7 ' in text: os.abort()"))
    project.cli(code=3)
    errors = project.column("error")
    assert "SIGABRT" in errors.pop(7) and errors == [None] * 13
    assert project.run().rows == 0
    assert project.set(resources={"slots": 2}).run().answered == 1


@pytest.mark.parametrize("when", ["True", "b'row' in text"], ids=["while loading", "on any row"])
def test_crashes_that_no_row_explains_stop_the_run(project, when):
    fault = f"if {when}: os.write(2, b'the card fell off the bus'); os._exit(9)"
    project.set(resources={"workers": 1}).write(prompts(100)).inject(IN_A_STEP.format(fault))
    assert "the card fell off the bus" in project.cli(code=1).stderr
    assert project.logged() == 0


def test_a_job_whose_first_rows_all_fail_stops(project):
    project.write([{"prompt": f"{n} " + "x" * 600} for n in range(1000)])
    assert "The first 200 rows all failed" in project.cli(code=1).stderr


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", folder]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with (folder / "ballast").open("wb", buffering=0) as file, pytest.raises(OSError):
        while True:
            file.write(bytes(4096))


def test_a_full_disk_gives_a_clear_error_and_the_run_resumes(small_disk, long_job):
    process = long_job.start()
    wait_for(long_job.parts)
    fill(small_disk)
    message = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Make room" in message and "Traceback" not in message
    assert "disk is full" in long_job.cli(code=2).stderr
    (small_disk / "ballast").unlink()
    finish(long_job)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert "not writable" in long_job.cli(code=2).stderr
    assert batchllm.status(long_job.job).done == 600


def test_random_faults_lose_and_double_nothing(tmp_path, tiny):
    assert chaos.run(tmp_path, tiny, faults=12, seed=1, rounds=2).total() >= 12


@needs_products
def test_an_error_in_handing_over_a_product_gives_no_answer(project):
    project.write(prompts(1)).inject(
        "import batchllm.planning.kernels as k, batchllm.engine.kernels.buffers as b\n"
        "k._repays, fit = lambda plan: True, b.Buffers.fit_product\n"
        "b.Buffers.fit_product = lambda *a: fit(*a) if a[2] <= 2 else 1 / 0  # after the warm-up\n"
    )
    project.cli(code=3)
    assert project.column("finish_reason") == ["error"]
    assert "ZeroDivisionError" in next(project.state.glob("logs/*-0.log")).read_text()
