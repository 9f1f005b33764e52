"""What the planner asks of a GPU worker, carried out by real workers on the CPU."""

import shutil

import pytest
from faults import IN_A_STEP, WHILE_LOADING
from project import prompts
from tiny_models import random_model

# The real planner chooses these only for a GPU.
PLANNED = """
import sys
if "child_main" not in sys.orig_argv[-1]:
    from dataclasses import replace
    from batchllm.planning import planner
    make_plan = planner.make_plan
    def changed(problem):
        plan = make_plan(problem)
        workers = tuple(replace(worker, {}) for worker in plan.workers)
        return plan if problem.cautious else replace(plan, workers=workers)
    planner.make_plan = changed
"""
TURNS, EXPERTS = PLANNED.format("contexts=2"), PLANNED.format("experts_in_ram=(1,)")
ONLY_ON_TRIAL = "if sys._getframe(1).f_locals['assignment'].is_on_trial: {}"
IN_THE_SECOND_CONTEXT = "if Context.__dict__.get('first', self) is not self: os.abort()\n" + (
    "        if b'corpus' in text: Context.first = self"
)
WRONG_NUMBERS = """
if "child_main" in sys.orig_argv[-1]:
    from batchllm.engine.llama.context import Context
    outputs, seen = Context.outputs, []
    def wrong(self, runs):
        seen.append(self)
        return [row + (0 if self is seen[0] else {}) for row in outputs(self, runs)]
    Context.outputs = wrong
"""
IGNORED_OVERRIDES = """
if "child_main" in sys.orig_argv[-1]:
    from batchllm.engine.llama import model
    overrides = model._overrides_to_ram
    model._overrides_to_ram = lambda layers: overrides([99])
"""
# Cards that compute on the CPU. A child notes its id when it probes, and when it loads the model.
CARDS = """
import os, sys
if "child_main" in sys.orig_argv[-1]:
    from dataclasses import replace
    from batchllm.engine.llama import library, model
    from batchllm.workers import loading
    from batchllm.sizing import Gpu
    cards = tuple(Gpu(f"Vulkan{{n}}", "card", 8 << 30, 8 << 30) for n in range({}))
    describe, load = library.describe_build, model.Model.__init__
    def on_the_cpu(self, path, gpus=(), layers=(), *others, **options):
        with open({!r}, "a") as file:
            print(os.getpid(), file=file)
        load(self, path, (), (), *others, **options)
    library.describe_build = lambda measure: replace(describe(measure), gpus=cards)
    model.Model.__init__, loading.check_placement = on_the_cpu, lambda *_: None
"""


@pytest.fixture
def expected(project):
    mixture = random_model(project.folder / "mixture.gguf", "qwen3moe")
    resources = {"workers": 1, "slots": 8, "kv_type": "f32"}
    project.set(models=mixture, resources=resources, temperature=5).write(prompts(100)).run()
    found = project.column("output")
    shutil.rmtree(project.output)
    assert len(set(found)) > 50
    return found


def last_worker(project):
    return project.history()[-1]["models"][-1]["plan"]["workers"][0]


def test_two_contexts_and_experts_in_ram_give_the_same_answers(project, expected):
    project.inject(PLANNED.format("contexts=2, experts_in_ram=(1,)"))
    assert "Planning again" not in project.cli().stderr
    assert project.column("output") == expected
    worker = last_worker(project)
    assert (worker["contexts"], worker["slots"], worker["experts_in_ram"]) == (2, 16, [1])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (TURNS + WHILE_LOADING.format(ONLY_ON_TRIAL.format("os.abort()")), "first answer"),
        (TURNS + IN_A_STEP.format(IN_THE_SECOND_CONTEXT), "first answer"),
        (TURNS + WRONG_NUMBERS.format("5"), "different numbers"),
        (TURNS + WRONG_NUMBERS.format("float('nan')"), "not finite"),
        (EXPERTS + IGNORED_OVERRIDES, "llama.cpp kept those of ()"),
    ],
    ids=["crash", "crash on rows", "disagreement", "nan", "placement"],
)
def test_a_plan_that_fails_its_start_up_check_gives_way(project, expected, fault, said):
    project.inject(fault)
    stderr = project.cli().stderr
    assert said in stderr and stderr.count("Planning again") == 1
    assert project.column("output") == expected
    worker = last_worker(project)
    assert (worker["contexts"], worker["experts_in_ram"]) == (1, [])


@pytest.mark.parametrize(("cards", "processes"), [(1, 1), (2, 3)])
def test_the_probe_goes_on_as_the_worker_of_a_single_card(project, cards, processes):
    ids = project.folder / "ids"
    project.set(resources={"workers": cards}).write(prompts(16))
    project.inject(CARDS.format(cards, str(ids)))
    project.cli()
    assert last_worker(project)["device"].startswith("vulkan")
    assert len(set(ids.read_text().split())) == processes


def test_a_plan_that_runs_out_of_memory_only_loses_half_its_slots(project, expected):
    fault = "if len(self._slot_ids) > 4: raise MemoryError('cudaMalloc failed')"
    project.inject(EXPERTS + WHILE_LOADING.format(fault))
    assert "fewer slots" in project.cli().stderr
    assert (last_worker(project)["slots"], last_worker(project)["experts_in_ram"]) == (4, [1])
