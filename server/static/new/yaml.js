// A job as the text that `onecard submit` reads.

import { dump, load } from "../vendor/js-yaml/js-yaml.esm.min.mjs";

const UNBROKEN = { lineWidth: -1, noRefs: true };

export const toYaml = (job) => dump(job, UNBROKEN);
export const toYamlLine = (value) => dump(value, { ...UNBROKEN, flowLevel: 0 }).trim();
export const fromYaml = (text) => load(text);
