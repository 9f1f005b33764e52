# From a survey workbook and a codebook to an evaluation and an Excel file:
#   batchllm run job.yaml
#   batchllm eval job.yaml --gold Code
#   batchllm export job.yaml coded.xlsx
# The answers are invented, and the column Code is model-labelled.
models: hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
inputs: {path: survey.xlsx, sheet: Responses}
output: results
system: {file: codebook.md}
prompt: '{{ row["What should we improve?"] }}'
when: row["What should we improve?"]  # skips those who gave no answer
choices:
  delays: late buses and long waits
  fares: the price of tickets and passes
  cleanliness: dirt, litter and smells
examples: {file: survey.xlsx, sheet: Examples}
