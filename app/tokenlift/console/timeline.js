// A timeline for each Decoder, with a line for each batch row, and one more timeline for the queue.

import { byId, count, duration, html, percent, pill, svg } from "./dom.js";

const SPAN_S = 30;
const MAX_QUEUE_ROWS = 16;

export function showDecoders(state) {
  const named = (values) => Object.fromEntries(state.timeline_fields.map((name, i) => [name, values[i]]));
  const decoders = state.decoders.map((one) => ({ ...one, requests: one.timelines.map(named) }));
  const waiting = [
    ...decoders.flatMap(({ requests }) => requests.filter(({ row }) => row === null)),
    ...state.queue.flatMap(({ tenant, waits_s }) => waits_s.map((sent_s) => ({ tenant, sent_s }))),
  ];
  const numUnlisted = state.queue.reduce((sum, one) => sum + one.size - one.waits_s.length, 0);
  byId("decoders").replaceChildren(
    ...decoders.map(decoder),
    queue(waiting, waiting.length + numUnlisted),
    html("div", { class: "axis" }, ["30 s ago", "20 s", "10 s", "now"].map((t) => html("span", {}, t))),
  );
}

function decoder({ id, requests, ...now }) {
  const inBatch = requests.filter(({ row }) => row !== null);
  const numRows = Math.max(Math.min(now.num_rows, 4), ...inBatch.map(({ row }) => row + 1));
  const facts = [
    now.hardware,
    `${now.num_running} of ${now.num_rows} places`,
    `${percent(now.utilization)} busy`,
    `cache ${percent(now.cache_share)}`,
    `${(now.memory_bytes / 2 ** 30).toFixed(1)} GiB`,
  ];
  return html("div", { class: "decoder" },
    html("div", { class: "facts" },
      html("h3", {}, `Decoder ${id}`),
      facts.map((fact) => html("span", {}, fact)),
      now.is_tripped ? pill("warn", "Breaker tripped") : pill("good", "Breaker at rest"),
    ),
    timeline(`The places of Decoder ${id}`, numRows, 18, inBatch),
  );
}

function queue(waiting, size) {
  const longest = waiting.sort((a, b) => b.sent_s - a.sent_s).slice(0, MAX_QUEUE_ROWS);
  const fact = size ? `${count(size)} waiting, for up to ${duration(longest[0].sent_s)}` : "empty";
  return html("div", { class: "queue" },
    html("div", { class: "facts" }, html("h3", {}, "Queue"), html("span", {}, fact)),
    timeline("The requests that wait", 4 * Math.ceil(longest.length / 4) || 4, 7,
      longest.map((one, row) => ({ ...one, row }))),
  );
}

function timeline(label, numRows, tallest, requests) {
  const pitch = Math.max(4, Math.min(tallest, Math.floor(300 / numRows)));
  const attributes = { class: "timeline", height: numRows * pitch + 6, role: "img", "aria-label": label };
  return svg("svg", attributes,
    [10, 20].map((ago) => svg("line", { x1: x(ago), x2: x(ago), y1: 0, y2: "100%" })),
    requests.map((one) => request(one, 4 + one.row * pitch, pitch)),
  );
}

const x = (ago) => `${(100 * (1 - Math.min(ago, SPAN_S) / SPAN_S)).toFixed(2)}%`;

function request(one, top, pitch) {
  const end = one.ended_s ?? 0;
  const start = one.started_s ?? end;
  const first = one.first_token_s ?? end;
  const hasRow = one.started_s != null;
  // Another request held the row while this one waited, so the wait is a thin line under the row.
  const under = hasRow ? Math.floor(pitch / 7) : 0;
  const height = pitch - under - (under ? 3 : pitch > 5 ? 2 : 1);
  const bar = (phase, from, to, y, thickness) => {
    const width = `${((100 * (Math.min(from, SPAN_S) - to)) / SPAN_S).toFixed(2)}%`;
    const isSeen = from > to && to < SPAN_S && thickness > 0;
    return isSeen && svg("rect", { class: phase, x: x(from), y, width, height: thickness, rx: 1.5 });
  };
  const story = [
    one.tenant,
    `queued ${duration(Math.max(0, one.sent_s - start))}`,
    hasRow && `${count(one.num_prompt_tokens)} tokens in, ${duration(start - first)}`,
    hasRow && `${count(one.num_output_tokens)} tokens out, ${duration(first - end)}`,
  ];
  return svg("g", { class: one.ended_s == null ? "request" : "request over" },
    svg("title", {}, story.filter(Boolean).join(" · ")),
    hasRow ? bar("queued", one.sent_s, start, top + height + 1, under) : bar("queued", one.sent_s, 0, top, height),
    bar("prefill", start, first, top, height),
    bar("decode", first, end, top, height),
  );
}
