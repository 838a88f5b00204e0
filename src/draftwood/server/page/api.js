// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

const KEY = "draftwood.key"; // in sessionStorage, which the browser forgets with the tab
let askForKey = async () => null;

export class ServerError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

/** `ask(refused)` resolves to a key, or to null if the user gives none. */
export function whenKeyIsNeeded(ask) {
  askForKey = ask;
}

async function call(path, body, { signal, mayAsk = true } = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const given = response.status === 401 && mayAsk && (await askForKey(key !== null));
  if (given) {
    sessionStorage.setItem(KEY, given);
    return call(path, body, { signal });
  }
  const answer = await response.json().catch(() => ({}));
  throw new ServerError(answer.error?.message ? answer.error : { message: `The server answered ${response.status}.` });
}

/** Resolves to `{id, max_model_len}`. */
export async function modelCard() {
  return (await (await call("v1/models")).json()).data[0];
}

/** Resolves to `{html, seconds}`. */
export async function renderMarkdown(text) {
  return (await call("page/markdown", { text }, { mayAsk: false })).json();
}

/** Yields the chunks of a chat completion. The server sends one for each round. */
export async function* streamChat(request, signal) {
  const options = { stream: true, stream_options: { continuous_usage_stats: true }, reasoning_format: "auto" };
  const response = await call("v1/chat/completions", { ...request, ...options }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  try {
    for (let piece; !(piece = await reader.read()).done; ) {
      const events = (unread + piece.value).split("\n\n");
      unread = events.pop();
      for (const data of events.map((event) => event.slice("data: ".length))) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new ServerError(chunk.error);
        yield chunk;
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // frees the request if the caller leaves early
  }
  throw new ServerError({ message: "The connection ended before the answer did." });
}
