"""Results with one row for each input row and sample, and a column for each model."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchllm.output.results import Results
from batchllm.pipeline.carried import converted


def widen(results: Results) -> tuple[pa.Schema, Iterator[pa.Table]]:
    items = ["item", "item_index"] if results.has_items else []
    shared = [*results.input_names.values(), "sample", *items, "source_file", "source_row"]
    taken = {name.lower() for name in shared}
    spread = {}
    for model in results.models:
        for step, column in results.main_columns.items():
            name = f"{model}_{step}" if step else model
            while name.lower() in taken:
                name += "_answer"
            taken.add(name.lower())
            spread[name] = (model, column)
    fields = [results.schema.field(name) for name in shared]
    fields += [results.schema.field(column).with_name(n) for n, (_, column) in spread.items()]
    schema = pa.schema(fields)

    def tables() -> Iterator[pa.Table]:
        for table, rows in results.numbered():
            samples = table["sample"].to_numpy()
            entries = rows * (int(samples.max()) + 1) + samples
            if items:  # two models may have given an earlier step's list other items
                texts = converted(table["item"], pa.string()).combine_chunks().dictionary_encode()
                parts = (table["item_index"], texts.indices)
                keys = np.stack([entries, *(part.fill_null(-1).to_numpy() for part in parts)], 1)
                entries = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
            _, first, target = np.unique(entries, return_index=True, return_inverse=True)
            columns = table.select(shared).take(first).columns
            models = table["model"].to_numpy()
            for model, column in spread.values():
                source = np.full(len(first), -1)
                source[target[models == model]] = np.flatnonzero(models == model)
                columns.append(table[column].take(pa.array(source, mask=source < 0)))
            yield pa.table(columns, schema=schema)

    return schema, tables()
