// What the form starts from: stages that suit the files, a copy of a job, or one of its checkpoints.

import { jobTitle } from "../wording.js";
import { stageSchemas, withoutDefaults } from "./schema.js";

const RICHEST_FIRST = ["preference", "sft", "prompts"];

/** What a file was made for. Pairs can also serve as examples, and either as prompts. */
export const purposeOf = ({ rows, rows_by_kind }) => RICHEST_FIRST.find((kind) => rows_by_kind[kind] === rows);

/** Gives a stage that needs data, and has none, the file that suits it best. */
export function withData(stage, schema, files) {
  const { required, "x-data-kind": kind } = stageSchemas(schema).get(stage.kind);
  const best = files.find((file) => purposeOf(file) === kind) ?? files.find(({ kinds }) => kinds.includes(kind));
  return best && required?.includes("data") && !stage.data ? { ...stage, data: best.id } : stage;
}

export function stagesFor(datasets) {
  const [pairs, examples, prompts] = RICHEST_FIRST.map((kind) => datasets.filter((each) => purposeOf(each) === kind));
  const training = [["sft", examples]];
  if (pairs.length && prompts.length) training.push(["reward", pairs], ["ppo", prompts]);
  else training.push(["dpo", pairs], ["grpo", prompts]);
  const used = training.filter(([, files]) => files.length);
  if (!used.length) return [];
  const [, lastFiles] = used.at(-1);
  return [
    ...used.map(([kind, files]) => ({ kind, data: files.length > 1 ? files.map(({ id }) => id) : files[0].id })),
    ...(lastFiles.every(({ kinds }) => kinds.includes("prompts")) ? [{ kind: "evaluate" }] : []),
    { kind: "merge" },
  ];
}

export const copyOf = (job, schema) => withoutDefaults(job.spec, schema);

/** `use` is "evaluate", "continue" or "merge". `stage` counts from 1. */
export function fromCheckpoint(job, schema, { stage, step, use }) {
  const { stages, ...settings } = copyOf(job, schema);
  const made = stages[stage - 1];
  const source = { job: job.id, stage, checkpoint: step };
  // Its rewards have to be named from outside the job that made them.
  const trainedRewards = [made.reward ?? []]
    .flat()
    .map((one) => (one.stage && !one.job ? { job: job.id, ...one } : one));
  const lastRewardStage = stages.slice(0, stage).findLastIndex(({ kind }) => kind === "reward") + 1;
  const rewards =
    trainedRewards.length || !lastRewardStage ? trainedRewards : [{ job: job.id, stage: lastRewardStage }];
  const scored = rewards.length ? { reward: rewards } : {};
  const next = {
    evaluate: { kind: "evaluate", policy: source, ...(made.eval_data && { data: made.eval_data }), ...scored },
    continue: { ...made, policy: source, ...(["ppo", "grpo"].includes(made.kind) && scored) },
    merge:
      made.kind === "reward" ? { kind: "merge", export: "reward", reward: source } : { kind: "merge", policy: source },
  };
  return { ...settings, name: `${jobTitle(job)}: ${use} step ${step}`, stages: [next[use]] };
}
