# Several questions about each image, which is encoded once.
models: hf:ggml-org/SmolVLM-256M-Instruct-GGUF:Q8_0  # its projector comes with it
inputs: questions.csv
output: results
images: image
prompt: "{{ question }}"
max_tokens: 16
