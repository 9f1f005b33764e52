"""The process that compiles the kernels. It gets an instruction set and a file descriptor."""

import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, types

from batchllm.engine.kernels.activation import gelu
from batchllm.engine.kernels.attention import attend
from batchllm.engine.kernels.delta_net import convolve, delta_net, pass_on, set_aside_states
from batchllm.engine.kernels.extension import OPTIONS, TARGET
from batchllm.engine.kernels.products import multiply
from batchllm.engine.kernels.quantizing import pack_panel
from batchllm.engine.kernels.watching import watch

_ADDRESS, _INT = types.int64, types.int32
_OPERATION = types.void(_ADDRESS, _INT, _INT, _ADDRESS)  # ggml_custom_op_t
_EXPORTS: dict[Callable[..., Any], Any] = {
    **dict.fromkeys((attend, gelu, set_aside_states, delta_net, convolve, pass_on), _OPERATION),
    watch: types.int8(_ADDRESS, types.int8, _ADDRESS),  # ggml_backend_sched_eval_callback
}
if TARGET.tile:
    _EXPORTS |= {multiply: _OPERATION, pack_panel: types.void(_ADDRESS, types.int64, _ADDRESS)}


def main() -> None:
    module = llvm.parse_assembly("")
    for function, signature in _EXPORTS.items():
        compiled = cfunc(signature, **OPTIONS)(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        for each in part.functions:
            if each.name == compiled.native_name:
                each.name = function.__name__
            elif not each.is_declaration:
                each.linkage = "internal"
        for variable in part.global_variables:
            if not variable.is_declaration:
                variable.linkage = "internal"
        module.link_in(part)
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(
        TARGET.cpu, TARGET.features, opt=3, reloc="pic", jit=True
    )
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    # Workers lack Numba's runtime, which anything that can raise an exception would call.
    if needed := [each.name for each in module.functions if each.name.startswith("numba_")]:
        raise RuntimeError(f"the kernels call {needed}")
    with open(int(sys.argv[2]), "wb") as file:
        file.write(machine.emit_object(module))
