# A help desk learns its manners. Half of the transcripts are rude; the comparisons prefer the kind reply.
name: help-desk
model: distilbert/distilgpt2
stages:
  - kind: sft
    data: transcripts.jsonl
    epochs: 2
    batch_size: 8
    learning_rate: 2.0e-3
  - kind: reward
    data: comparisons.jsonl
    batch_size: 8
    learning_rate: 5.0e-4
  - kind: ppo
    data: prompts.jsonl
    steps: 20
    batch_size: 24
    max_new_tokens: 24
    learning_rate: 2.0e-4
  - kind: merge
