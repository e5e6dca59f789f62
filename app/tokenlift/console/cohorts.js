// The table of percentiles by cohort.

import { byId, count, duration, html } from "./dom.js";

const HEADINGS = {
  prompt_length: "Prompt tokens",
  output_length: "Output tokens",
  tenant: "Tenant",
  priority: "Priority",
};
const SHARES = ["p50", "p95", "p99"];

export function showCohorts({ cohorts, slo }, by) {
  const panel = byId("cohorts");
  if (!cohorts.length) {
    return panel.replaceChildren(html("p", { class: "dim" }, "No request has ended in this period."));
  }
  const group = (title, note) => html("th", { colspan: 3 }, title, html("small", {}, note));
  const table = html("table", {},
    html("tr", {},
      html("th", { colspan: 2 }),
      group("First token", `SLO ${duration(slo.ttft)}`),
      group("Between tokens", `SLO ${duration(slo.gap)}`),
      group("Whole reply", "no SLO"),
    ),
    html("tr", {},
      [HEADINGS[by], "Requests", ...SHARES, ...SHARES, ...SHARES, "Where time goes"]
        .map((text) => html("th", {}, text)),
    ),
    cohorts.map((cohort) =>
      html("tr", { class: "cohort" },
        html("td", {}, cohort.name),
        html("td", {}, count(cohort.count)),
        cells(cohort.ttft, slo.ttft),
        cells(cohort.gap, slo.gap),
        cells(cohort.total, Infinity),
        html("td", {}, split(cohort.means)),
      ),
    ),
  );
  // The scroller stays, so that a narrow screen keeps its place in the table.
  const scroller = panel.querySelector(".scroller") ?? html("div", { class: "scroller" });
  if (!scroller.isConnected) panel.replaceChildren(scroller);
  scroller.replaceChildren(table);
}

function cells(seconds, limit) {
  if (!seconds) return SHARES.map(() => html("td", { class: "dim" }, "–"));
  return seconds.map((s) => html("td", { class: s > limit ? "bad" : "" }, duration(s)));
}

function split(means) {
  const phases = Object.entries(means);
  const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  const title = phases.map(([phase, seconds]) => `${phase} ${duration(seconds)}`).join(", ");
  const parts = phases.map(([phase, seconds]) => {
    const part = html("span", { class: phase });
    part.style.flexGrow = seconds / total;
    return part;
  });
  return html("div", { class: "split", title: `On average: ${title}` }, parts);
}
