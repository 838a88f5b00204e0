// Showing one message. Only the server's rendering of Markdown is ever parsed as HTML; all else is set as text.

import { renderMarkdown } from "./api.js";

const COLOURS = 4;
const LEAST_WAIT_MS = 500; // between two renderings of an answer that is streaming
const RENDERING_SHARE = 0.01; // of the server's time

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(label, onclick) {
  return element("button", { type: "button", onclick }, label);
}

async function copy(text, pressed) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Plain HTTP from another machine has no clipboard API.
    document.addEventListener("copy", (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault()), { once: true });
    document.execCommand("copy");
  }
  pressed.textContent = "Copied";
  setTimeout(() => (pressed.textContent = "Copy"), 1500);
}

function copyButton(text) {
  return button("Copy", (event) => copy(text(), event.target));
}

function lastTextIn(node) {
  return node?.lastChild ? lastTextIn(node.lastChild) : node instanceof Text && node;
}

function statsLine({ stats, note }) {
  const parts = stats ? [`${stats.tokens} token${stats.tokens === 1 ? "" : "s"}`] : [];
  if (stats?.perSecond) {
    parts.push(`${stats.perSecond.toFixed(1)} tokens a second`, `${stats.perRound.toFixed(2)} tokens a round`);
  }
  return [...parts, note].filter(Boolean).join(" · ");
}

export class MessageView {
  /** `actions` are buttons. `onGrowth` is called when a rendering arrives, with a function that applies it. */
  constructor(message, byRound, actions, onGrowth) {
    Object.assign(this, { message, byRound, onGrowth });
    this.root = document.getElementById("message").content.firstElementChild.cloneNode(true);
    this.root.className = message.role;
    this.root.querySelector("h2").textContent = message.role === "user" ? "You" : "The model";
    this.root.querySelector("footer").append(...actions, copyButton(() => message.content));
    this.details = this.root.querySelector(".reasoning");
    this.content = this.root.querySelector(".content");
    this.tail = this.content; // where new text goes until the next rendering
    this.shown = { reasoning: 0, content: 0, rounds: 0 };
    this.rendered = 0; // characters of the content
    this.nextRendering = this.lastSeconds = 0;
    this.update();
  }

  /** Shows what the message has gained. */
  update() {
    const { message, shown } = this;
    const { reasoning = "", content, rounds = [] } = message;
    if (this.byRound) {
      for (const [thought, said, tokens] of rounds.slice(shown.rounds)) {
        const properties = { className: `round round-${shown.rounds++ % COLOURS}`, title: `Tokens: ${tokens}` };
        if (thought) this.details.lastChild.append(element("span", properties, reasoning.substr(shown.reasoning, thought)));
        if (said) this.content.append(element("span", properties, content.substr(shown.content, said)));
        shown.reasoning += thought;
        shown.content += said;
      }
    }
    if (reasoning.length > shown.reasoning) this.details.lastChild.append(reasoning.slice(shown.reasoning));
    if (content.length > shown.content) this.tail.append(content.slice(shown.content));
    Object.assign(shown, { reasoning: reasoning.length, content: content.length });
    this.details.hidden = !reasoning;
    this.root.querySelector(".stats").textContent = statsLine(message);
    if (performance.now() >= this.nextRendering) this.render();
  }

  /** An answer that cannot be rendered stays plain text. */
  async render() {
    const text = this.message.content;
    if (this.byRound || this.message.role === "user" || text.length === this.rendered) return;
    this.nextRendering = Infinity;
    const answer = await renderMarkdown(text).catch(() => null);
    if (!answer || text.length < this.rendered) return;
    this.rendered = text.length;
    // One slow rendering may only have loaded a language's lexer, so it takes two to slow the pace.
    const seconds = Math.min(answer.seconds, this.lastSeconds);
    this.lastSeconds = answer.seconds;
    this.nextRendering = performance.now() + Math.max(LEAST_WAIT_MS, (1000 * seconds) / RENDERING_SHARE);
    this.onGrowth(() => this.replaceContent(answer.html, text));
  }

  /** Blocks that have not changed stay in place, and so does a selection in them. */
  replaceContent(html, text) {
    const blocks = [...element("template", { innerHTML: html }).content.children];
    for (const block of blocks) {
      for (const pre of block.matches("pre") ? [block] : block.querySelectorAll("pre")) {
        pre.tabIndex = 0; // so that the keyboard can scroll it
        pre.prepend(copyButton(() => pre.querySelector("code").textContent));
      }
    }
    const old = [...this.content.childNodes];
    const differs = blocks.findIndex((block, index) => !old[index]?.isEqualNode(block));
    const kept = differs < 0 ? blocks.length : differs;
    old.slice(kept).forEach((node) => node.remove());
    this.content.append(...blocks.slice(kept));
    this.content.classList.add("markdown");

    const inCode = (text.match(/^ *```/gm) ?? []).length % 2 === 1;
    const leaves = this.content.querySelectorAll(inCode ? "pre code" : "p, li, h1, h2, h3, h4, td");
    const lastText = inCode && !text.endsWith("\n") && lastTextIn(leaves[leaves.length - 1]);
    if (lastText) lastText.data = lastText.data.replace(/\n$/, ""); // rendering has ended the open line
    const isOpen = inCode || !/(\n|```)$/.test(text);
    const space = inCode || !isOpen ? "" : text.match(/ *$/)[0];
    this.tail = element("span", { className: "tail" }, space + this.message.content.slice(text.length, this.shown.content));
    ((isOpen && leaves[leaves.length - 1]) || this.content).append(this.tail);
  }
}
