// What can be taken away: each finished stage's files, and the metrics.

import { downloadLink, jobPath } from "../api.js";
import { tags } from "../dom.js";
import { plural, size } from "../format.js";

const { a, details, div, li, span, summary, ul } = tags;

export const stageDownload = (job, stage) => downloadLink(jobPath(job.id, "/artifacts.zip"), { stage: stage.name });

export const artifactPath = (job, path) =>
  jobPath(job.id, `/artifacts/${path.split("/").map(encodeURIComponent).join("/")}`);

export function downloadList(job, artifacts) {
  const metrics = (file, words) =>
    a({ class: "button", href: downloadLink(jobPath(job.id, file)), download: "" }, words);
  return ul(
    { class: "downloads" },
    job.stages.map((stage) =>
      stageFiles(
        job,
        stage,
        artifacts.filter(({ path }) => path.startsWith(`${stage.name}/`)),
      ),
    ),
    li(
      { class: "metrics" },
      span({}, "Metrics"),
      div({ class: "actions" }, metrics("/metrics.csv", "CSV"), metrics("/tensorboard.zip", "TensorBoard")),
    ),
  );
}

function stageFiles(job, stage, files) {
  if (!files.length) return null;
  const total = files.reduce((sum, file) => sum + file.bytes, 0);
  const line = ({ path, bytes }) =>
    li(
      {},
      a({ href: downloadLink(artifactPath(job, path)), download: "" }, path),
      span({ class: "quiet" }, ` ${size(bytes)}`),
    );
  return li(
    {},
    details(
      {},
      summary({}, stage.output, span({ class: "quiet small" }, ` ${plural(files.length, "file")}, ${size(total)}`)),
      ul({ class: "files small" }, files.map(line)),
    ),
    a(
      { class: "button", href: stageDownload(job, stage), download: "", "aria-label": `${stage.output} as a zip` },
      "Zip",
    ),
  );
}
