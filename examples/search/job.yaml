# A vector for each chunk of the archive's documents. Then:
#   python nearest.py "When can I borrow books?"
models: hf:sentence-transformers/all-MiniLM-L6-v2
inputs: ../archive/documents
output: results
keep: path
task: embed
each: text | chunks(400, overlap=50)
