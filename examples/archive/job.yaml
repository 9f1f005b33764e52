# A summary of each document in a folder, however long, with the new ones added each night:
#   batchllm cron job.yaml --schedule "0 2 * * *" --max-time 4h
models: hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
inputs: documents  # PDF, Word, PowerPoint, HTML, mail, Markdown and text
output: results
keep: path
max_tokens: 40
steps:
  - name: notes
    each: text | chunks(400)  # about 4000 suits a larger model
    prompt: "{{ item }}\n\nSay in one sentence what this text is about."
    check: output | wordcount > 3  # or else it is sampled again
    attempts: 3
  - name: summary
    prompt: "{{ notes | join('\n') }}\n\nSummarise these notes in one sentence."
