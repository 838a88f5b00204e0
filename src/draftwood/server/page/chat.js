// The page's behaviour: the open conversation, asking for an answer, the list of chats and the settings.

import { ServerError, modelCard, streamChat, whenKeyIsNeeded } from "./api.js";
import * as store from "./store.js";
import { MessageView, button, element } from "./view.js";

const SAMPLING = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed"];
const SAVE_MS = 5000; // while an answer streams
const DRAFT = "draftwood.draft";
const $ = (id) => document.getElementById(id);

let settings = store.loadSettings();
let conversation = store.loadConversation(location.hash.slice(1)) ?? (location.hash ? null : store.allConversations()[0]) ?? store.newConversation();
let running = null; // {controller, done}, while an answer streams
let context = Infinity; // in tokens
const skippedTurns = new Map(); // by conversation: how many of the oldest did not fit in the context

function showError(error) {
  const unreachable = error instanceof TypeError; // as fetch reports it
  $("error").textContent = unreachable ? "The server cannot be reached. See whether it is running." : (error?.message ?? "");
}

function keeping(save) {
  try {
    save();
  } catch {
    showError({ message: "The browser's storage is full, so this is not kept. Delete some chats." });
  }
}

const save = () => keeping(() => store.saveConversation(conversation));

/** Applies a change, and follows the end of the conversation unless the user has scrolled away from it. */
function following(change) {
  const scroller = $("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

// The conversation

let views = [];

/** Messages that are on the page already keep their views. With `anew`, the answers do not. */
function showMessages(anew = false) {
  const { messages } = conversation;
  views = messages.map((message, index) => {
    if (views[index]?.message === message && !(anew && message.role === "assistant")) return views[index];
    const actions = [message.role === "user" ? button("Edit", () => edit(index)) : button("Retry", () => retry(index))];
    return new MessageView(message, Boolean(settings.byRound), actions, following);
  });
  $("messages").replaceChildren(...views.map((view) => view.root));
  $("empty").hidden = messages.length > 0;
  $("legend").hidden = !settings.byRound || !messages.length;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

async function stop() {
  running?.controller.abort();
  await running?.done;
}

async function open(another) {
  await stop();
  conversation = another;
  history.replaceState(null, "", `#${conversation.id}`);
  showError(null);
  showMessages();
  showList();
}

/** Answers `messages`, which replace the conversation's. If later turns would be lost, they go on as a new chat. */
async function continueFrom(messages, losesTurns) {
  await stop();
  if (losesTurns) await open(store.newConversation());
  const before = conversation.messages;
  const answer = { role: "assistant", content: "", reasoning: "", rounds: [] };
  const controller = new AbortController();
  conversation.messages = [...messages, answer];
  const done = (async () => {
    setBusy(true);
    try {
      await receive(messages, answer, controller.signal);
    } catch (error) {
      answer.note = controller.signal.aborted ? "stopped" : "failed";
      if (!answer.rounds.length) answer.note += ", so later answers leave this turn out";
      if (!controller.signal.aborted) showError(error);
      // An answer is replaced only by a whole one, and a message only by one that gets an answer.
      const isRetry = before.at(-2) === messages.at(-1);
      const replaces = before.length > messages.length && before.at(-1).content;
      if (replaces && (isRetry || !answer.rounds.length)) {
        if (!isRetry) $("input").value = [messages.at(-1).content, $("input").value].filter(Boolean).join("\n\n");
        conversation.messages = before;
        showMessages();
      }
    }
    running = null;
    setBusy(false);
  })();
  running = { controller, done };
}

function setBusy(busy) {
  if (busy) showError(null);
  save();
  if (busy) showMessages();
  showList();
  const hadFocus = [$("send"), $("stop"), document.body].includes(document.activeElement);
  $("send").hidden = busy;
  $("stop").hidden = !busy;
  if (hadFocus) $("input").focus();
  $("status").textContent = busy ? "The model is answering." : "The answer has ended.";
  if (!busy) following(() => (views.at(-1).update(), views.at(-1).render()));
}

function request(messages, skipped) {
  const starts = messages.flatMap((message, index) => (message.role === "user" ? [index] : []));
  const sent = messages.slice(starts[skipped]).map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  const body = { messages: settings.system ? [{ role: "system", content: settings.system }, ...sent] : sent };
  for (const name of SAMPLING) if (settings[name]) body[name] = Number(settings[name]);
  if (settings.thinking) body.chat_template_kwargs = { enable_thinking: settings.thinking === "on" };
  return body;
}

/** Streams into `answer`. While the prompt is too long, it leaves out the older half of the turns. */
async function receive(all, answer, signal) {
  const isEmpty = (message) => message?.role === "assistant" && !message.rounds?.length;
  const messages = all.filter((message, index) => !isEmpty(message) && !isEmpty(all[index + 1])); // turns that failed
  const room = context - Math.min(Number(settings.max_tokens) || context / 4, context / 2) || Infinity; // for the prompt
  const turns = messages.filter((message) => message.role === "user").length;
  let skipped = Math.min(skippedTurns.get(conversation.id) ?? 0, turns - 1);
  while (true) {
    answer.note = skipped ? `oldest turns left out to fit the context: ${skipped}` : "";
    try {
      await readChunks(streamChat(request(messages, skipped), signal), answer, skipped < turns - 1 ? room : Infinity);
      skippedTurns.set(conversation.id, skipped);
      return;
    } catch (error) {
      const tooLong = error instanceof ServerError && error.code === "context_length_exceeded";
      if (!tooLong || skipped === turns - 1) throw error;
      skipped = Math.floor((skipped + turns) / 2);
    }
  }
}

async function readChunks(chunks, answer, room) {
  let first = null; // the time of the first token, which the prefill yields
  let saved = performance.now();
  for await (const { choices, usage, speculation } of chunks) {
    if (!usage) continue; // a heartbeat
    if (usage.prompt_tokens > room) throw new ServerError({ code: "context_length_exceeded" });
    const { content = "", reasoning_content: reasoning = "" } = choices[0].delta;
    const tokens = usage.completion_tokens;
    const now = performance.now();
    first ??= now;
    answer.rounds.push([reasoning.length, content.length, tokens - (answer.stats?.tokens ?? 0)]);
    answer.reasoning += reasoning;
    answer.content += content;
    // Until the server's own figures come with the last chunk, these are the page's.
    const seconds = speculation?.decode_seconds ?? (now - first) / 1000;
    const perRound = speculation?.tokens_per_round ?? (tokens - 1) / (answer.rounds.length - 1);
    answer.stats = { tokens, perSecond: seconds && (tokens - 1) / seconds, perRound };
    if (choices[0].finish_reason === "length") answer.note = [answer.note, "cut off at the limit on tokens"].filter(Boolean).join(" · ");
    following(() => views.at(-1).update());
    if (now - saved > SAVE_MS) (saved = now), save();
  }
}

function retry(index) {
  const { messages } = conversation;
  continueFrom(messages.slice(0, index), index < messages.length - 1);
}

function edit(index) {
  const { root, content, message } = views[index];
  const box = element("textarea", { value: message.content, ariaLabel: "Your message" });
  const form = element("form", { className: "editor" }, box, element("button", { className: "primary" }, "Send again"));
  const close = () => {
    form.replaceWith(content);
    root.querySelector("footer button").focus();
  };
  form.append(button("Cancel", close));
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!box.value.trim()) return;
    const { messages } = conversation;
    continueFrom([...messages.slice(0, index), { role: "user", content: box.value }], index < messages.length - 2);
  };
  box.onkeydown = (event) => (event.key === "Escape" ? (event.stopPropagation(), close()) : sendOnEnter(event));
  content.replaceWith(form);
  box.focus();
}

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

$("input").value = sessionStorage.getItem(DRAFT) ?? "";
$("input").onkeydown = sendOnEnter;
$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("input").value;
  if (running || !content.trim()) return;
  $("input").value = "";
  continueFrom([...conversation.messages, { role: "user", content }], false);
};
$("stop").onclick = stop;
addEventListener("keydown", (event) => event.key === "Escape" && !document.querySelector("dialog[open]") && stop());
addEventListener("pagehide", () => {
  if (running) save();
  sessionStorage.setItem(DRAFT, $("input").value);
});

// The list of chats

function toggleList(shown) {
  document.body.classList.toggle("listing", shown);
  $("show-list").ariaExpanded = String(shown);
}

async function choose(another) {
  await open(another);
  toggleList(false);
  $("input").focus();
}

function showList() {
  const items = store.allConversations().map(({ id, messages }) => {
    const title = messages[0]?.content.trim().slice(0, 80) || "Untitled";
    const link = button(title, async () => (await stop(), choose(store.loadConversation(id) ?? store.newConversation())));
    link.ariaCurrent = id === conversation.id ? "true" : null;
    const remove = button("×", async () => {
      if (!confirm(`Delete the chat "${title}"?`)) return;
      if (id === conversation.id) await open(store.newConversation());
      store.deleteConversation(id);
      showList();
      $("new").focus();
    });
    remove.ariaLabel = `Delete the chat: ${title}`;
    return element("li", {}, link, remove);
  });
  $("conversations").replaceChildren(...items);
}

$("new").onclick = () => choose(store.newConversation());
$("show-list").onclick = () => toggleList(!document.body.classList.contains("listing"));
addEventListener("storage", () => {
  // Another tab has changed something. If it answered in this chat meanwhile, this tab's answer goes on as a new one.
  const stored = store.loadConversation(conversation.id);
  if (stored && stored.updated !== conversation.updated) {
    if (running) {
      conversation.id = store.newConversation().id;
      history.replaceState(null, "", `#${conversation.id}`);
    } else {
      conversation = stored;
      showMessages();
    }
  }
  settings = { ...store.loadSettings(), byRound: settings.byRound };
  showList();
});

// Settings and the key

function changeSettings(changes) {
  settings = { ...settings, ...changes };
  document.documentElement.dataset.theme = settings.theme ?? "";
  keeping(() => store.saveSettings(settings));
}

const settingsForm = $("settings").firstElementChild;
$("show-settings").onclick = () => {
  for (const field of settingsForm.elements) if (field.name) field.value = settings[field.name] ?? "";
  $("settings").showModal();
};
settingsForm.oninput = () => changeSettings(Object.fromEntries(new FormData(settingsForm)));
$("by-round").checked = Boolean(settings.byRound);
$("by-round").onchange = (event) => {
  changeSettings({ byRound: event.target.checked });
  showMessages(true);
};

whenKeyIsNeeded((refused) => {
  const dialog = $("sign-in");
  const field = dialog.querySelector("input");
  $("key-hint").textContent = refused ? "The server did not accept that key." : "It is the one given to --api-key.";
  field.value = dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue ? field.value.trim() : null), { once: true }));
});

document.documentElement.dataset.theme = settings.theme ?? "";
await open(conversation);
try {
  const card = await modelCard();
  $("model").textContent = card.id;
  context = card.max_model_len;
  views.forEach((view) => view.nextRendering === Infinity && view.render()); // they may have lacked the key
} catch (error) {
  showError(error);
}
