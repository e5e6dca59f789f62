// The playground.

import { byId, count, duration, html, pill } from "./dom.js";
import { call, linesOf } from "./server.js";

const list = byId("messages");
let history = [];
let stopper = null; // while a reply streams

class Reply {
  text = html("p", { class: "text" });
  #thinking = html("p", { class: "dim" });
  #facts = html("div", { class: "facts" }, "sent");
  #sentAt = performance.now();
  #firstAt = null;
  element = html("div", { class: "message assistant" }, this.#thinking, this.text, this.#facts);

  notice(text) {
    if (this.#firstAt === null) this.#facts.replaceChildren(text);
  }

  take({ choices: [choice], usage, timings, degraded }) {
    const now = performance.now();
    this.#firstAt ??= now;
    this.#thinking.append(choice.delta.reasoning_content ?? "");
    this.text.append(choice.delta.content ?? "");
    const numTokens = usage.completion_tokens;
    const decodeMs = timings?.decode_ms ?? now - this.#firstAt;
    const facts = [
      pill("dim", `first token ${duration((this.#firstAt - this.#sentAt) / 1000)}`),
      numTokens > 1 && decodeMs > 0 && pill("dim", `${((1000 * (numTokens - 1)) / decodeMs).toFixed(1)} tok/s`),
      pill("dim", `${count(numTokens)} tokens`),
      degraded && pill("warn", `degraded: ${degraded.replace("_", " ")}`),
      choice.finish_reason && choice.finish_reason !== "stop" && pill("warn", `ended by ${choice.finish_reason}`),
    ];
    this.#facts.replaceChildren(...facts.filter(Boolean));
  }

  fail(error) {
    if (this.#firstAt === null) this.#facts.replaceChildren();
    const wasStopped = error.name === "AbortError";
    this.#facts.append(wasStopped ? pill("dim", "stopped") : html("span", { class: "bad" }, error.message));
  }
}

async function stream(messages, reply, signal) {
  const body = JSON.stringify({
    messages,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_progress: true, continuous_usage_stats: true },
  });
  for await (const line of linesOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (line === "data: [DONE]") return;
    const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
    if (line.startsWith("data: ")) {
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      reply.take(chunk);
    } else if (line.startsWith(": ") && line !== ": ping") reply.notice(line.slice(2));
    if (isAtEnd) list.scrollTop = list.scrollHeight;
  }
  throw new Error("The connection was cut.");
}

async function send(content) {
  const [earlier, reply] = [history, new Reply()];
  const question = { role: "user", content };
  list.append(html("div", { class: "message user" }, html("p", {}, content)), reply.element);
  list.scrollTop = list.scrollHeight;
  stopper = new AbortController();
  byId("send").textContent = "Stop";
  try {
    await stream([...earlier, question], reply, stopper.signal);
  } catch (error) {
    reply.fail(error);
    if (!reply.text.textContent && error.name !== "AbortError") byId("prompt").value ||= content;
  }
  const answer = reply.text.textContent;
  if (answer) earlier.push(question, { role: "assistant", content: answer });
  stopper = null;
  byId("send").textContent = "Send";
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("prompt").value;
  if (stopper) stopper.abort();
  else if (content.trim()) {
    byId("prompt").value = "";
    send(content);
  }
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!stopper) byId("composer").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  stopper?.abort();
  history = [];
  list.replaceChildren();
});
