"""This machine's 8-bit peak: a loop of nothing but VNNI dot products, on every core at once.

    python benchmarks/peak.py [FIGURES.jsonl]

With what `compare.py --json` wrote, it also gives batchllm's share of that on random Llama models.
"""

import ctypes
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
from random_models import SHAPES, active_weights

from batchllm.planning.cpu import read_cpu

SUMS = 12  # enough independent chains to hide the instruction's latency
ROUNDS = 500_000_000


def loop(bits: int) -> str:
    vector = f"<{bits // 32} x i32>"
    dot = f"{vector} @llvm.x86.avx512.vpdpbusd.{bits}"
    lines = [f"declare {dot}({vector}, {vector}, {vector})"]
    lines += ["define void @peak(ptr %numbers, i64 %rounds) {", "start:"]
    lines += [f"%first{n} = load volatile {vector}, ptr %numbers, align 1" for n in range(SUMS + 1)]
    lines += ["br label %loop", "loop:", "%round = phi i64 [0, %start], [%next, %loop]"]
    lines += [f"%sum{n} = phi {vector} [%first{n}, %start], [%new{n}, %loop]" for n in range(SUMS)]
    factor = f"{vector} %first{SUMS}"
    lines += [f"%new{n} = call {dot}({vector} %sum{n}, {factor}, {factor})" for n in range(SUMS)]
    lines += ["%next = add i64 %round, 1", "%more = icmp ult i64 %next, %rounds"]
    lines += ["br i1 %more, label %loop, label %end", "end:"]
    lines += [f"store volatile {vector} %new{n}, ptr %numbers, align 1" for n in range(SUMS)]
    return "\n".join([*lines, "ret void", "}"])


def peak() -> float:
    """Operations a second, with a product and a sum counted as two. The best of three."""
    cpu = read_cpu()
    if not cpu.features & {"AVX512_VNNI", "AVX_VNNI"}:
        raise SystemExit("This CPU has no VNNI.")
    bits = 512 if "AVX512_VNNI" in cpu.features else 256
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    machine = llvm.Target.from_default_triple().create_target_machine(**host)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(loop(bits)), machine)
    engine.finalize_object()
    run = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(
        engine.get_function_address("peak")
    )

    def seconds() -> float:
        numbers = [ctypes.create_string_buffer(bytes(range(101, 165))) for _ in range(cpu.threads)]
        started = time.perf_counter()
        with ThreadPoolExecutor(cpu.threads) as pool:
            list(pool.map(run, numbers, [ROUNDS] * cpu.threads))
        return time.perf_counter() - started

    return cpu.threads * ROUNDS * SUMS * bits / 8 * 2 / min(seconds() for _ in range(3))


def operations(model: str, ours: dict) -> float:
    """A second, in the products with the weights. Only outputs pass the last feed-forward."""
    _, name, *layers = model.split(":")
    shape = replace(SHAPES[name], layers=int(layers[0])) if layers else SHAPES[name]
    for_outputs = (shape.vocabulary + 3 * shape.hidden) * shape.width
    tokens = ours["computed_tokens_per_second"] - ours["loaded_rate"]  # an answer's last is not run
    outputs = ours["loaded_rate"] * ours["output_tokens"] / ours["rows"]
    return 2 * (tokens * (active_weights(shape) - for_outputs) + outputs * for_outputs)


def main() -> None:
    most = peak()
    print(f"{most / 1e9:,.0f} billion 8-bit operations a second")
    for line in Path(sys.argv[1]).read_text().splitlines() if sys.argv[1:] else []:
        result = json.loads(line)
        if result["model"].startswith("random:llama"):
            reached = operations(result["model"], result["contenders"]["batchllm"])
            case = f"{result['model']}, {result['workload']}"
            print(f"{case}: {reached / 1e9:,.0f} billion, {reached / most:.0%}")


if __name__ == "__main__":
    main()
