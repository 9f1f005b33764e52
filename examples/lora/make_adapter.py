"""Write a random adapter. For a real one, give `lora` its PEFT folder or hub repository."""

from pathlib import Path

import gguf
import numpy as np

writer = gguf.GGUFWriter(Path(__file__).with_name("adapter.gguf"), "llama")
writer.add_type("adapter")
writer.add_string("adapter.type", "lora")
writer.add_float32("adapter.lora.alpha", 4)
chance = np.random.default_rng(0)
for name, shape in {"a": (4, 1536), "b": (576, 4)}.items():
    weights = chance.standard_normal(shape, np.float32) / 2
    writer.add_tensor(f"blk.15.ffn_down.weight.lora_{name}", weights)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
