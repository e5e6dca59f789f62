// The diagnosis, and the tiles under it.

import { byId, count, html, percent, svg } from "./dom.js";

export function showDiagnosis({ diagnosis, tenant }) {
  const note = (text) => html("p", { class: "card" }, text);
  const cards = diagnosis?.findings.map(({ title, figures, advice }) =>
    html("div", { class: "card finding" },
      html("h2", {}, title),
      html("ul", {}, figures.map((figure) => html("li", {}, figure))),
      html("p", {}, html("b", {}, "Try: "), advice),
    ),
  ) ?? [note(`You see the requests of ${tenant}. An operator also sees the others, and a diagnosis.`)];
  if (!cards.length) cards.push(note(diagnosis.summary));
  // Left alone while it says the same, so that it can be selected and copied.
  const panel = byId("diagnosis");
  if (panel.textContent !== cards.map((card) => card.textContent).join("")) {
    panel.replaceChildren(...cards);
  }
}

export function showTiles({ now, trends, outcomes, verdicts, ...state }) {
  const judged = (verdicts.met ?? 0) + (verdicts.missed ?? 0);
  const mishaps = Object.entries({ ...outcomes, degraded: state.degraded })
    .filter(([name, number]) => number && name !== "completed")
    .map(([name, number]) => `${count(number)} ${name}`);
  const hits = percent(state.cached_tokens / (state.prompt_tokens || 1));
  byId("tiles").replaceChildren(
    tile("", "Met the SLO", judged ? percent((verdicts.met ?? 0) / judged) : "–",
      [`${count(outcomes.completed ?? 0)} completed`, ...mishaps].join(", "), []),
    tile("decode", "Decode", count(trends.decode.at(-1) ?? 0), "tokens a second", trends.decode),
    tile("prefill", "Prefill", count(trends.prefill.at(-1) ?? 0), "tokens a second", trends.prefill),
    tile("decode", "Running", count(now.num_running), `of ${now.num_rows} places`, trends.running),
    tile("queued", "Waiting", count(now.num_waiting), "for a place", trends.waiting),
    tile("", "Cache", percent(now.cache_share), `in use, ${hits} prefix hits`, trends.cache, 1),
  );
}

function tile(phase, title, value, detail, trend, top = Math.max(1, ...trend)) {
  const points = trend.map((y, x) => `L${x} ${(1 - y / top).toFixed(3)}`).join("");
  const end = Math.max(1, trend.length - 1);
  return html("div", { class: `card tile ${phase}` },
    html("h3", {}, title),
    html("strong", {}, value),
    html("small", {}, detail),
    svg("svg", { viewBox: `0 -0.05 ${end} 1.1`, preserveAspectRatio: "none", "aria-hidden": true },
      trend.length > 1 && svg("path", { d: `M-9 2${points}L${end + 9} 2` }),
    ),
  );
}
