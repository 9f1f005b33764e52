# Each chunk of a long document gets a note, which must be a sentence. The notes are then summed up.
models: hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
inputs: documents
output: results
keep: path
max_tokens: 60
steps:
  - name: notes
    each: text | chunks(300)
    prompt: "{{ item }}\nSay in one sentence what the tenant must do."
    check: output | wordcount > 3
    attempts: 3
  - name: summary
    prompt: "{{ notes | join('\n') }}\nSummarise these notes."
