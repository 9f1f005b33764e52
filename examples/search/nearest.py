"""Print the chunks that are nearest to a question. Run job.yaml first."""

import sys
from pathlib import Path

import duckdb

import batchllm

HERE = Path(__file__).parent
MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"

question = batchllm.apply([sys.argv[1]], models=MODEL, task="embed", progress=False)[0]
# The vectors have length 1, so their inner product is their cosine.
nearest = duckdb.execute(
    """SELECT list_inner_product(embedding, $vector) AS cosine, path, item FROM read_parquet($file)
       WHERE embedding IS NOT NULL ORDER BY cosine DESC LIMIT 3""",
    {"vector": question["embedding"], "file": str(HERE / "results/results.parquet")},
)
for cosine, path, chunk in nearest.fetchall():
    print(f"{cosine:.2f}  {path}  {' '.join(chunk.split())[:80]}")
