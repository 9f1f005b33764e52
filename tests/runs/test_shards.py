import json
import random

import numpy as np
from faults import SLOW
from project import SMOL, prompts, wait_for

import batchllm
from batchllm.job.loading import load_job
from batchllm.pipeline.shards import Sharding
from batchllm.pipeline.workspace import reading


def owners(project, count):
    with reading(load_job(project.job)) as workspace:
        return Sharding(workspace, count).owners(workspace.units)


def questions(documents, each):
    rows = [
        {"doc": f"{n} " * 200, "q": f"question {q}"} for n in range(documents) for q in range(each)
    ]
    return random.Random(0).sample(rows, len(rows))


def test_rows_stay_with_their_document_and_keep_their_shard(project):
    rows = questions(80, 20)
    before = owners(project.set(prompt="{{ doc }} {{ q }}").write(rows[:700]), 4)
    after = owners(project.write(rows), 4)
    assert (after[:700] == before).all() and set(after) == {0, 1, 2, 3}
    assert len({(row["doc"], shard) for row, shard in zip(rows, after, strict=True)}) == 80


def test_one_document_for_all_rows_still_spreads(project):
    project.set(prompt="{{ doc }} {{ q }}", slurm={"shards": 4}).write(questions(1, 400))
    balance = batchllm.plan(project.job)["shards"]
    assert balance == np.bincount(owners(project, 4)).tolist() and max(balance) < 140
    assert "4 shards of" in project.cli("plan").stdout


def test_the_last_shard_publishes_and_the_count_may_change(project):
    first = project.write(prompts(40)).run(shard=(0, 2))
    assert 0 < first.rows < 40 and not first.published
    shards = json.loads(project.cli("status", "--json").stdout)["shards"]
    assert [(shard["done"], shard["pending"]) for shard in shards] == [
        (first.rows, 0),
        (0, 40 - first.rows),
    ]
    assert sum(project.run(shard=(index, 3)).rows for index in range(3)) == 40 - first.rows
    assert (project.column("id"), project.logged()) == (list(range(40)), 40)


def test_only_overlapping_runs_are_refused(project):
    project.set(checkpoint_seconds=0.3, resources={"slots": 1}).write(prompts(2000)).inject(SLOW)
    project.start("run", "--shard", "0/2")
    wait_for(project.parts)
    for shard, code in (("0/1", 75), ("2/4", 75), ("1/3", 75), ("1/4", 0)):
        project.cli("run", "--shard", shard, "--limit", "1", code=code)


def test_shards_that_start_together_convert_once_and_fill_one_folder(project, smol):
    project.env["BATCHLLM_CACHE"] = str(project.folder / "cache")
    project.set(models=SMOL, max_tokens=1, resources={"threads": 1}).write(prompts(12))
    processes = [project.start("run", "--shard", f"{index}/3") for index in range(3)]
    messages = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], messages
    assert "".join(messages).count("Converting") == 1
    assert (project.column("id"), project.logged(), len(project.history())) == (
        list(range(12)),
        12,
        3,
    )


def test_a_sampled_later_step_does_not_depend_on_the_order_of_the_shards(project):
    steps = [
        {"name": "label", "prompt": "{{ prompt }}", "regex": "a"},
        {"name": "reply", "prompt": "Write about {{ label }}", "temperature": 5},
    ]
    project.set(steps=steps).write(prompts(8) * 2).run(shard=(1, 2))
    assert project.run(shard=(0, 2)).published
    assert len(set(project.column("reply"))) == 16
