# The thoughts go to `reasoning`, and `choices` applies to the answer after them.
models: hf:unsloth/Qwen3-0.6B-GGUF:Q8_0
thinking: 1500  # the most tokens to think for; or true, or false
inputs: questions.txt
output: results
choices: ["yes", "no"]
max_tokens: 2000
