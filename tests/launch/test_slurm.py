"""A real one-node Slurm cluster on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from faults import IN_A_STEP
from project import ROOT, prompts, wait_for
from s3_server import SECRET

pytestmark = pytest.mark.slow
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MaxArraySize=3
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=2000
PartitionName=main Nodes=ALL Default=YES GraceTime=1
PartitionName=urgent Nodes=ALL PriorityTier=9 PreemptMode=OFF
"""
SLOW_AT_FIRST = IN_A_STEP.format("time.sleep(0.02 * ('SLURM_RESTART_COUNT' not in os.environ))")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        assert "BATCHLLM_TESTS_NEED_SLURM" not in os.environ
        pytest.skip("the Slurm tests need root, and slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        facts = {"host": socket.gethostname().split(".")[0], "cpus": os.cpu_count()}
        text = CONFIGURATION.format(folder=folder, ports=[free_port(), free_port()], **facts)
        (folder / "slurm.conf").write_text(text)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists)
        wait_for(lambda: slurm("sinfo", "-h", "-p", "main", "-o", "%T") == "idle")
        yield
        slurm("scancel", "--user=root")
        wait_for(lambda: not slurm("squeue", "-h"))


def submit(project, code=0):
    return project.cli("slurm", "--submit", code=code).stdout.strip()


def final_states(job_id):
    wait_for(lambda: not slurm("squeue", "-h", "-j", job_id), 400)
    return slurm("squeue", "-h", "-r", "-t", "all", "-j", job_id, "-o", "%T").split()


def is_answering(project):
    return list(project.state.glob("progress/*.json"))


def logs(project):
    return "".join(path.read_text() for path in project.state.glob("logs/slurm-*"))


def test_an_array_fills_one_folder_from_a_frozen_spec(project):
    comment = 'it\'s "a" $HOME #1 \\n'
    project.set(inputs="*.jsonl", output="50% res ults").write(prompts(60))
    project.output = project.folder / "50% res ults"
    project.state = project.output / "_batchllm"
    project.set(slurm={"shards": 2, "cpus": 1, "options": {"hold": True, "comment": comment}})
    project.env |= {"SBATCH_ARRAY_INX": "5", "SBATCH_OUTPUT": "/dev/null", "SQUEUE_STATES": "R"}
    job_id, spec = submit(project), project.job.read_text()
    assert slurm("squeue", "-h", "-j", job_id, "-o", "%k") == comment
    assert "already in the queue" in project.cli("slurm", "--submit", code=75).stderr
    assert project.cli("status").stdout.count("PENDING") == 2
    project.write(prompts(5, 100), "late.jsonl").job.write_text("broken: [")
    slurm("scontrol", "release", job_id)
    assert final_states(job_id) == ["COMPLETED"] * 2, logs(project)
    assert (project.column("id"), project.logged()) == (list(range(60)), 60)
    for run in project.history():
        assert [(w["threads"], len(w["cpus"])) for w in run["models"][0]["plan"]["workers"]] == [
            (1, 1)
        ]
    (project.folder / "late.jsonl").unlink()
    project.job.write_text(spec)
    shards = json.loads(project.cli("status", "--json").stdout)["shards"]
    assert [(shard["pending"], shard["slurm_state"]) for shard in shards] == [(0, "COMPLETED")] * 2
    assert submit(project) == "" and logs(project).count("rows to answer") == 2


def test_a_frozen_job_keeps_its_url_s_credentials_off_the_disk(project, s3):
    s3.put("a.jsonl", b'{"prompt": "by its signature"}\n')
    s3.put("in/b.jsonl", b'{"prompt": "by the variables"}\n')
    s3.client.put_object_acl(Bucket="corpus", Key="a.jsonl", ACL="public-read")
    project.set(inputs=[f"{s3.endpoint}/corpus/a.jsonl?Signature=SIGNED", "s3://corpus/in/"])
    job_id = submit(project.set(slurm={"options": {"hold": True}}))
    s3.put("in/late.jsonl", b'{"prompt": "late"}\n')
    s3.requests.clear()
    slurm("scontrol", "release", job_id)
    assert final_states(job_id) == ["COMPLETED"], logs(project)
    assert project.column("prompt") == ["by its signature", "by the variables"]
    assert ("HEAD", "/corpus/a.jsonl", "Signature=SIGNED") in s3.requests
    written = b"".join(path.read_bytes() for path in project.output.rglob("*") if path.is_file())
    assert b"SIGNED" not in written and SECRET.encode() not in written


def test_more_shards_than_an_array_holds_publish_their_own_files(project):
    for n in range(4):
        project.write([{"id": n, "text": f"File {n} is short. It ends here."}], f"in/{n}.jsonl")
    project.inject("import batchllm.pipeline.shards as s; s.SMALL_JOB_BYTES = 1")
    project.set(inputs="in/*", each="text | chunks(20)", publish="per_file")
    project.set(slurm={"shards": 4, "cpus": 1, "max_running": 2})
    assert "sbatch --array=0-0 SCRIPT 3" in project.cli("slurm").stderr
    job_ids = submit(project).split()
    assert [final_states(job_id) for job_id in job_ids] == [["COMPLETED"] * 3, ["COMPLETED"]]
    results = pq.read_table(project.output / "results")
    assert results["id"].to_pylist() == [0, 0, 1, 1, 2, 2, 3, 3]
    shards = json.loads(project.cli("status", "--json").stdout)["shards"]
    assert [(shard["done"], shard["slurm_state"]) for shard in shards] == [(2, "COMPLETED")] * 4
    assert submit(project) == ""


@pytest.fixture
def long_job(project):
    project.set(resources={"slots": 1}, slurm={"cpus": 1}).write(prompts(1000)).inject(
        SLOW_AT_FIRST
    )
    return project


def check_finished_in_two_attempts(project, job_id):
    assert final_states(job_id) == ["COMPLETED"], logs(project)
    assert [run["exit_code"] for run in project.history()] == [75, 0]
    assert (project.column("id"), project.logged()) == (list(range(1000)), 1000)


def test_the_time_limit_means_a_checkpoint_and_a_requeue(long_job):
    check_finished_in_two_attempts(long_job, submit(long_job.set(slurm={"cpus": 1, "time": "1"})))
    assert "Stopped by SIGUSR1" in logs(long_job) and logs(long_job).count("rows to answer") == 2


def test_pre_emption_means_a_checkpoint_and_a_requeue(long_job):
    job_id = submit(long_job)
    wait_for(lambda: is_answering(long_job))
    slurm("sbatch", "-p", "urgent", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    check_finished_in_two_attempts(long_job, job_id)


def test_scancel_checkpoints_and_a_new_submission_runs_only_what_is_left(long_job):
    long_job.set(slurm={"cpus": 1, "shards": 2}).run(shard=(0, 2))
    before, job_id = long_job.logged(), submit(long_job)
    wait_for(lambda: is_answering(long_job))
    slurm("scancel", job_id)
    assert final_states(job_id) == ["CANCELLED"] and before < long_job.logged() < 1000
    long_job.inject("")
    assert final_states(submit(long_job)) == ["COMPLETED"]
    assert [run["shard"] for run in long_job.history()] == ["0/2", "1/2", "1/2"]
    assert (long_job.column("id"), long_job.logged()) == (list(range(1000)), 1000)


@pytest.mark.parametrize("reason", ["no progress", "max_requeues"])
def test_requeues_end(long_job, reason):
    stuck = reason == "no progress"
    long_job.inject(IN_A_STEP.format("time.sleep(600)") if stuck else SLOW_AT_FIRST)
    job_id = submit(long_job.set(slurm={"cpus": 1, "max_requeues": 5 * stuck}))
    wait_for(lambda: is_answering(long_job))
    slurm("scancel", "--batch", "--signal=USR1", job_id)
    assert final_states(job_id) == ["FAILED"] and reason in logs(long_job)


def test_the_ready_scripts_and_a_failed_run(project):
    def sbatch(name, *options):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        sizes = ["-c", "1", "--mem", "900", "--gres", "none", *options]
        command = ["sbatch", "--parsable", *sizes, ROOT / f"slurm/{name}.sbatch", "job.yaml"]
        reply = subprocess.check_output(
            command, cwd=project.folder, env=os.environ | {"PATH": path}, text=True
        )
        return final_states(reply.strip())

    project.write(prompts(20))
    assert sbatch("gpu") == ["FAILED"]
    assert sbatch("array", "--array=1-2") == ["COMPLETED"] * 2 and len(project.rows()) == 20
    project.write(prompts(21))
    assert sbatch("cpu") == ["COMPLETED"] and len(project.rows()) == 21
