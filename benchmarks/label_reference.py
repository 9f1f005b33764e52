"""Each label's token probabilities by transformers. labels.py runs this in PyTorch's environment.

It reads a model's name, chats and labels as JSON. For each chat and label, it writes the tokens,
their log probabilities, and that of the word ending after them.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_grad_enabled(False)
asked = json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(asked["model"])
model = AutoModelForCausalLM.from_pretrained(asked["model"], dtype=torch.float32)
pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
ends_a_word = torch.tensor([not piece[:1].isalnum() for piece in pieces])

paths = [tuple(tokenizer.encode(label)) for label in asked["labels"]]
nodes = sorted({path[:depth] for path in paths for depth in range(1, len(path) + 1)})
row_of = {node: row for row, node in enumerate([(), *nodes])}
# All labels go through in one pass, in which a token sees only those before it in its label.
ancestry = torch.tensor([[node[: len(other)] == other for other in nodes] for node in nodes])

texts = tokenizer.apply_chat_template(asked["chats"], add_generation_prompt=True, tokenize=False)
prompts = tokenizer(texts).input_ids
shared = next(at for at, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
cache = model(torch.tensor([prompts[0][:shared]])).past_key_values
results = []
for prompt in prompts:
    tokens = prompt[shared:] + [node[-1] for node in nodes]
    positions = [*range(shared, len(prompt)), *(len(prompt) + len(node) - 1 for node in nodes)]
    mask = torch.ones(len(tokens), shared + len(tokens), dtype=torch.bool).tril(shared)
    mask[-len(nodes) :, -len(nodes) :] = ancestry
    logits = model(
        torch.tensor([tokens]),
        attention_mask=mask[None, None],
        position_ids=torch.tensor([positions]),
        past_key_values=cache,
        logits_to_keep=len(nodes) + 1,
    ).logits[0]
    cache.crop(-len(tokens))
    rows = logits.log_softmax(-1)
    results.append(
        [
            {
                "pieces": [pieces[token] for token in path],
                "logprobs": [
                    rows[row_of[path[:at]], token].item() for at, token in enumerate(path)
                ],
                "end": rows[row_of[path], ends_a_word].logsumexp(0).item(),
            }
            for path in paths
        ]
    )
json.dump(results, sys.stdout)
