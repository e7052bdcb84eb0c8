// Plain words for the API's names. A name that is not here is shown as it is.

const STAGES = {
  sft: ["Fine-tune", "Learns to answer as your examples do."],
  reward: ["Reward model", "Learns to score replies, from pairs of a better and a worse one."],
  ppo: ["PPO", "Tries replies to your prompts, and learns to give those that score well."],
  dpo: ["DPO", "Learns straight from pairs of a better and a worse reply."],
  grpo: ["GRPO", "Tries several replies to each prompt, and learns from the best. It suits rewards that are rules."],
  evaluate: ["Evaluate", "Compares replies before and after training, on prompts that it never saw."],
  merge: ["Merge", "Writes the result as one model that loads anywhere."],
  apply_delta: ["Apply a delta", "Adds published differences to the model's weights."],
};

const METRICS = { reward: "Reward", kl: "KL", reply_tokens: "Reply length", loss: "Loss", accuracy: "Accuracy" };
const DATA_KINDS = {
  sft: "examples to imitate",
  preference: "pairs of a better and a worse reply",
  prompts: "prompts",
};

/** The metrics that say most about a run, in the order in which they are drawn. */
export const HEADLINES = Object.keys(METRICS);

export const stageTitle = (kind) => STAGES[kind]?.[0] ?? kind;
export const stagePurpose = (kind) => STAGES[kind]?.[1];
export const metricTitle = (name) => METRICS[name] ?? name;
export const dataKindWords = (kind) => DATA_KINDS[kind] ?? kind;
export const jobTitle = (job) => job.name ?? job.id;
