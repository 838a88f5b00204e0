// Conversations and settings in localStorage. Each conversation has its own key, so that tabs do not overwrite each other.
//
// A conversation is {version, id, updated, messages}, and a message {role, content}. An answer also has `reasoning`,
// `stats`, `note` and `rounds`. Each round is [characters of reasoning, characters of content, tokens].

const VERSION = 1;
const PREFIX = "draftwood.conversation.";
const SETTINGS = "draftwood.settings";

function read(key) {
  try {
    const value = JSON.parse(localStorage.getItem(key));
    return value?.version === VERSION ? value : null;
  } catch {
    return null;
  }
}

export function newConversation() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  return { version: VERSION, id, updated: Date.now(), messages: [] };
}

export function loadConversation(id) {
  const found = read(PREFIX + id);
  return Array.isArray(found?.messages) ? found : null;
}

/** The latest first. */
export function allConversations() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  const found = ids.map((key) => loadConversation(key.slice(PREFIX.length)));
  return found.filter(Boolean).sort((a, b) => b.updated - a.updated);
}

/** Throws if the storage is full. */
export function saveConversation(conversation) {
  conversation.updated = Date.now();
  localStorage.setItem(PREFIX + conversation.id, JSON.stringify(conversation));
}

export function deleteConversation(id) {
  localStorage.removeItem(PREFIX + id);
}

export function loadSettings() {
  return read(SETTINGS) ?? {};
}

export function saveSettings(settings) {
  localStorage.setItem(SETTINGS, JSON.stringify({ ...settings, version: VERSION }));
}
