# PPO alone teaches a 14M model to pick a column that is not full. It takes about a minute on a CPU.
name: connect-four
model: EleutherAI/pythia-14m
template: none # The prompt is the board, with nothing around it.
stages:
  - kind: ppo
    data: train.jsonl.xz # Written by ../positions.py.
    eval_data: held_out.jsonl.xz
    reward:
      function: choice
      args: {column: legal, pattern: '^[A-G]\b', right: 3, wrong: -3, unreadable: -9}
    max_new_tokens: 2
    missing_eos_penalty: 0 # The move is read from the reply's start, so the reply need not end.
    epochs: 2
    batch_size: 32
  - kind: merge
