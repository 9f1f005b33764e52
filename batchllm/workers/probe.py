"""Measure a model and a job in a child process, without loading the weights."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from batchllm.engine.intake import Intake
from batchllm.engine.llama.measure import measure, unallocated, with_matrices
from batchllm.engine.llama.ollama_blobs import refuse_if_patched
from batchllm.engine.llama.pooling import check_reranker
from batchllm.engine.llama.vision import Projector
from batchllm.engine.scheduler import Limits
from batchllm.engine.shape import estimate_shape
from batchllm.models.gguf_files import checked_parts
from batchllm.sizing import MIB, JobShape, ModelNeeds, Sample
from batchllm.workers.protocol import Assignment

_PROJECTOR_BUFFERS = 400 * MIB  # an estimate: decoded tiles and the encoder's graph
_CONSTRAINT_BYTES_PER_TOKEN = 400  # llguidance's tables of the vocabulary


def inspect(
    assignment: Assignment, sample: Sample, gpu: str | None, kv_type: str
) -> tuple[ModelNeeds, JobShape]:
    files = assignment.files
    refuse_if_patched(files.path)
    with closing(unallocated(files.path, gpu)) as model:
        parts = [str(part) for part in checked_parts(Path(files.path))]
        if assignment.pooling == "rank":
            check_reranker(model, parts)
        needs = measure(model, parts, assignment.embeds, kv_type, assignment.pooling)
        needs = with_matrices(needs, [*parts, files.mmproj] if files.mmproj else parts)
        projector = files.mmproj and Projector(files.mmproj, model, 1, 512, on_gpu=False)
        limits = Limits(1, model.context_tokens, model.context_tokens)
        intake = Intake(model, assignment.steps, assignment.today, limits, projector or None)
        intake.check()
        thinking = tuple(map(intake.thinking, assignment.steps))
        shape = replace(estimate_shape(intake, sample, model.context_tokens), thinking=thinking)
        if projector:  # the sample may have missed the largest image
            shape = replace(
                shape, largest_block=max(shape.largest_block, projector.largest_block())
            )
            projector.close()
        attached = sum(os.path.getsize(path) for path in (files.mmproj, files.lora) if path)
        guided = any(s.constraint and s.constraint.grammar for s in assignment.steps)
        tables = guided * _CONSTRAINT_BYTES_PER_TOKEN * model.vocabulary.size
    attached += _PROJECTOR_BUFFERS * bool(projector)
    needs = replace(needs, attached=attached, encodes_images=bool(projector))
    return replace(needs, process=needs.process + tables), shape
