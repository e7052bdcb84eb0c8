# Legal moves in ultimate tic-tac-toe: a small board and a cell, such as E5.
name: ultimate-tic-tac-toe
model: EleutherAI/pythia-14m
template: none # The prompt is the board, with nothing around it.
stages:
  - kind: sft # Teaches the notation. While every reply is unreadable, PPO has nothing to prefer.
    data: train.jsonl.xz # Written by ../positions.py.
    max_rows: 1600
    learning_rate: 1.0e-3
  - kind: ppo
    data: train.jsonl.xz
    eval_data: held_out.jsonl.xz
    reward:
      function: choice
      args: {column: legal, pattern: '^[A-I][1-9]\b', right: 3, wrong: -3, unreadable: -9}
    max_new_tokens: 3
    missing_eos_penalty: 0 # The move is read from the reply's start, so the reply need not end.
    batch_size: 32
    learning_rate: 5.0e-4
    warmup: 0.03
    beta: 0.05
  - kind: merge
