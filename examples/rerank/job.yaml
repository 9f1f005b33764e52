# How well each passage answers its question, in `score`. This model needs the convert extra.
models: hf:cross-encoder/ms-marco-MiniLM-L6-v2
inputs: questions.jsonl
output: results
task: rerank
query: "{{ question }}"
each: passages
truncate: true
