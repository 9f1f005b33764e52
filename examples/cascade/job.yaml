# A quick model labels every review, and only those that it is unsure of go on to a careful one.
# To run anywhere, both are the same small model here. Give `careful` a larger one.
models: hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
inputs: reviews.csv
output: results
steps:
  - name: quick
    prompt: &question |
      Review: {{ review }}
      Is this review positive or negative? Answer with one word.
    choices: [Positive, Negative]
    scores: true  # makes `confidence` exact
  - name: careful
    when: quick_confidence < 0.6
    model: hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
    prompt: *question
    choices:
      Positive: the customer is pleased
      Negative: the customer complains
    examples:
      - {review: The lid cracked in a week., answer: Negative}
      - {review: Light and easy to clean., answer: Positive}
