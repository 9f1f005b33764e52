models: tiny.gguf
inputs: inbox/*
output: results
accumulate: true
steps:
  - {name: free, prompt: "{{ text }}", max_tokens: 6, thinking: 2}
  - {name: label, prompt: "{{ free }} {{ text }}", choices: [no, yes]}
