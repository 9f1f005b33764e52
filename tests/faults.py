"""Code for Project.inject, with a gap for a line that breaks a real worker."""

IN_A_STEP = """
import os, signal, sys, time
if "child_main" in sys.orig_argv[-1]:
    from batchllm.engine.llama.context import Context
    compute = Context.compute
    def broken(self, batch):
        text = b" ".join(bytes(t for t in run.sequence.tokens if t < 256) for run in batch)
        {}
        return compute(self, batch)
    Context.compute = broken
"""
SLOW = IN_A_STEP.format("time.sleep(0.01)")
WHILE_LOADING = """
import os, signal, sys, time
if "child_main" in sys.orig_argv[-1]:
    from batchllm.engine.llama.context import Context
    warm_up = Context.warm_up
    def broken(self):
        {}
        warm_up(self)
    Context.warm_up = broken
"""
# With a lease of two seconds, a run stops itself before it renames a file with $SUSPEND_AT.
SUSPENDED = """
import os, signal
import batchllm.disk
batchllm.disk.LEASE_SECONDS, replace = 2, os.replace
def suspending(source, target):
    if os.environ["SUSPEND_AT"] in os.path.basename(target):
        os.environ["SUSPEND_AT"] = "nothing"
        os.kill(os.getpid(), signal.SIGSTOP)
    replace(source, target)
os.replace = suspending
"""
