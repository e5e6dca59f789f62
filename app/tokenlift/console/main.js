// Polls the server while the page is in view, and hands the state to each panel.

import "./chat.js";
import { showCohorts } from "./cohorts.js";
import { byId } from "./dom.js";
import { showDecoders } from "./timeline.js";
import { call, key, restartWith, takeComplaint } from "./server.js";
import { showDiagnosis, showTiles } from "./summary.js";

// Each poll takes processor time from a busy Decoder, most of all where the browser shares its machine.
const PERIOD_MS = { calm: 1000, busy: 2500 };
const BUSY = 0.85;
const main = document.querySelector("main");
let timer;
let numPolls = 0;
let viewer = null; // the tenant to whom this page has shown something

async function poll() {
  clearTimeout(timer);
  if (document.hidden) return;
  const number = ++numPolls;
  const query = new URLSearchParams({ window_s: byId("window").value, by: byId("by").value });
  const answer = await call(`console/state?${query}`, { signal: AbortSignal.timeout(10_000) })
    .then((response) => response.json())
    .catch((error) => error);
  if (number !== numPolls) return;
  if (answer.status === 401) {
    if (key) return restartWith(null, "That key is not known.");
    return viewer === null ? askForKey() : restartWith(null);
  }
  // The key has passed to another tenant, or the server no longer has tenants.
  if (!(answer instanceof Error) && answer.viewer !== (viewer ??= answer.viewer)) return restartWith(key);
  const isBusy = answer.decoders?.some((one) => one.utilization > BUSY);
  timer = setTimeout(poll, isBusy ? PERIOD_MS.busy : PERIOD_MS.calm);
  main.classList.toggle("stale", answer instanceof Error);
  if (answer instanceof Error) showHealth("bad", answer.status ? answer.message : "Unreachable");
  else show(answer);
}

function show(state) {
  main.hidden = false;
  byId("sign-in").hidden = true;
  byId("sign-out").hidden = !key;
  byId("model").textContent = state.model;
  const { num_decoders: numDecoders } = state.now;
  if (!state.num_ingresses) showHealth("bad", "The Scheduler doesn't answer");
  else {
    const decoders = `${numDecoders} Decoder${numDecoders === 1 ? "" : "s"}`;
    const ingresses = `${state.num_ingresses} Ingress${state.num_ingresses === 1 ? "" : "es"}`;
    showHealth(numDecoders ? "good" : "warn", `${decoders} · ${ingresses}`);
  }
  showDiagnosis(state);
  showTiles(state);
  showDecoders(state);
  showCohorts(state, byId("by").value);
}

function showHealth(tone, text) {
  Object.assign(byId("health"), { className: `pill ${tone}`, textContent: text });
}

function askForKey() {
  byId("sign-in").hidden = false;
  byId("key-error").textContent ||= takeComplaint();
  showHealth("dim", "Locked");
  byId("key").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("key").value.trim();
  byId("key").value = "";
  if (/^[!-~]+$/.test(text)) restartWith(text);
  else byId("key-error").textContent = "A key has only ASCII characters, and no spaces.";
});
byId("sign-out").addEventListener("click", () => restartWith(null));
byId("window").addEventListener("change", poll);
byId("by").addEventListener("change", poll);
document.addEventListener("visibilitychange", poll);

const root = document.documentElement.dataset;
root.theme = localStorage.getItem("theme") ?? "";
byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.theme = (root.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.theme);
});

poll();
