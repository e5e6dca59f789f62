// Calls to the server, with the key of this tab.

// A page has one key for all its life. Another identity gets a newly loaded page, so nothing of the
// earlier one can be left in a panel, in a reply that still streams or in a field's undo history.
export const key = sessionStorage.getItem("key");
let isRestarting = false;

// `complaint` is shown on the next page, if that asks for a key.
export function restartWith(nextKey, complaint = "") {
  if (isRestarting) return;
  isRestarting = document.body.hidden = true;
  sessionStorage.clear();
  if (nextKey) sessionStorage.setItem("key", nextKey);
  if (complaint) sessionStorage.setItem("complaint", complaint);
  location.reload();
}

export function takeComplaint() {
  const complaint = sessionStorage.getItem("complaint");
  sessionStorage.removeItem("complaint");
  return complaint ?? "";
}

// The Back button can revive a page from before the tab's key changed.
addEventListener("pageshow", () => {
  const tabsKey = sessionStorage.getItem("key");
  if (tabsKey !== key) restartWith(tabsKey);
});

export async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
