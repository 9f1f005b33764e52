"""The crontab line and the sbatch script, run by a plain shell."""

import os
import re
import subprocess

import pytest
from project import Project, prompts

from batchllm import SpecError
from batchllm.launch.cron import crontab_line


@pytest.fixture
def awkward(tmp_path, tiny):
    (folder := tmp_path / '100% it\'s $(touch leak) "x"').mkdir()
    return Project(folder, tiny).write(prompts(3))


def test_the_crontab_line_works_in_a_bare_environment(awkward, tmp_path):
    line = awkward.cli(
        "cron", "--schedule", "0 2 * * mon-fri", "--max-time", "1h30m"
    ).stdout.strip()
    assert line.startswith("0 2 * * mon-fri ") and line.endswith("--max-time 5400s")
    assert not re.search(r"(?<!\\)%", line)
    command = line.split(maxsplit=5)[5].replace(r"\%", "%")  # as cron does
    for _ in range(2):
        done = subprocess.run(
            ["env", "-i", "/bin/sh", "-c", command], cwd=tmp_path, capture_output=True, check=True
        )
        assert done.stdout + done.stderr == b""
    first, second = awkward.history()
    assert (first["rows"], first["exit_code"], second["rows"], second["models"]) == (3, 0, 0, [])
    assert first["models"][0]["weight_format"] == "F32" and first["output_tokens"] == 18
    assert not (tmp_path / "leak").exists()


@pytest.mark.parametrize(
    "schedule", ["0 2 * *", "0 25 * * *", "* * * * * rm", "@sometimes", "*/0 * * * *"]
)
def test_a_bad_schedule_is_refused(tmp_path, schedule):
    with pytest.raises(SpecError, match="--schedule"):
        crontab_line(tmp_path, schedule, [])


def test_quiet_prints_trouble(project):
    message = project.write([{"prompt": "a"}, {"other": 1}]).cli("run", "--quiet", code=3).stderr
    assert message.startswith("1 row failed") and "rows.jsonl:2" in message


def test_spec_values_stay_data_in_the_sbatch_script(awkward, tmp_path):
    options = {"comment": 'a "b" $HOME\ntouch leak', "exclusive": True, "--nice": 5}
    awkward.set(
        slurm={
            "partition": "p q",
            "shards": 2,
            "max_running": 1,
            "memory": "2G",
            "options": options,
        }
    )
    script = awkward.cli("slurm", "--set", "system=$(touch leak)\n'").stdout
    for directive in (
        '--partition="p q"',
        "--array=0-1%1",
        "--mem=2048M",
        "--exclusive",
        "--nice=5",
    ):
        assert f"\n#SBATCH {directive}\n" in script
    for task in "01":
        env = os.environ | {"SLURM_ARRAY_TASK_ID": task}
        subprocess.run(["bash"], input=script, text=True, cwd=tmp_path, env=env, check=True)
    assert len(awkward.rows()) == 3 and not (tmp_path / "leak").exists()


def test_an_image_gets_the_jobs_folders_and_the_gpu(project):
    script = (
        project.write(prompts(1))
        .set(slurm={"image": "b.sif", "gpus": "a100:2"})
        .cli("slurm")
        .stdout
    )
    command = script.splitlines()[-1]
    assert "--gres=gpu:a100:2" in script and "--set resources.device=gpu" in command
    assert "apptainer exec --nv" in command and f"--bind {project.folder} " in command
