// A page of a queue's messages. It is read once and then stays as it is, so that no row moves under the pointer.
import { move, purge, replay } from "./actions.js";
import { closeButton, showDialog } from "./dialog.js";
import { asWritten, changed, link, onItsOwn } from "./link.js";
import { asText, button, byId, element, linkTo, localTime, span, table, terms } from "./view.js";

const MESSAGES_IN_PAGE = 20, EXCERPT = 160;
let lastPage = {};

export async function loadMessages(client, queue, after, filters = {}) {
  const query = { queue, ...filters, after: after ? asWritten(after) : null, limit: MESSAGES_IN_PAGE + 1, excerpt: EXCERPT };
  const key = JSON.stringify([query, link.changes, location.hash]);
  if (lastPage.key !== key || !lastPage.messages.length) {
    lastPage = { key, queue, after, at: new Date(), messages: await client.command("peek", query, { readNumber: asWritten }) };
  }
  return lastPage;
}

const isLetter = (message) => message.headers?.["x-reason"] !== undefined;
const contentOf = (message) => (message.encoding ? `base64: ${message.content}` : asText(message.content));
const lastLine = (text) => asText(text).trimEnd().split("\n").at(-1);
const onOne = (action, queue, { id }) => () => action(queue, { ids: [id] }, ` with the id ${id.text}`);

async function openMessage(queue, { id }, stream) {
  const show = (content, buttons = []) => showDialog(`Message ${id.text}`, content, (close) => [closeButton(close), ...buttons]);
  show(span("quiet", "Reading…"));
  try {
    const [message] = await onItsOwn((client) => client.command("peek", { queue, ids: [id] }, { readNumber: asWritten }));
    if (!byId("dialog").open) return;
    if (!message) return show(span("warn", "It has left the queue."));
    const { "x-error": error, ...headers } = message.headers ?? {}, { attempt, group, dedup_id, user, due, date } = message;
    const facts = Object.entries({ queue, key: message.extend, time: localTime(date), attempt, due: due && localTime(due), group, dedup_id, user, ...headers });
    const block = (title, text) => [element("h3", {}, title), element("pre", { tabIndex: 0 }, text)];
    const actions = [isLetter(message) && button("Replay", onOne(replay, queue, message)),
      button("Move", onOne(move, queue, message)), button("Purge", onOne(purge, queue, message), "danger")];
    show([
      terms("facts", facts.filter(([, value]) => value !== undefined).map(([name, value]) => [name, asText(value)])),
      ...(error ? block("Error", asText(error)) : []), ...block("Content", contentOf(message)),
    ], stream ? [] : actions);
  } catch (error) {
    if (byId("dialog").open) show(span("bad", error.message));
  }
}

/** `at(after)` gives the address of another page. */
export function messageList({ queue, after, at: readAt, messages }, at, stream = false) {
  const rows = messages.slice(0, MESSAGES_IN_PAGE), letters = rows.some(isLetter);
  const actions = (message) => [button("Open", () => openMessage(queue, message, stream)),
    isLetter(message) && !stream && button("Replay", onOne(replay, queue, message))];
  return [
    table({ id: "messages", rows, keyOf: ({ id }) => id.text, empty: after ? "No more messages." : "No messages." }, [
      ["Id", "number", ({ id }) => id.text],
      ["Time", "nowrap", ({ date, due }) => [localTime(date), due && span("quiet block", `due ${localTime(due)}`)]],
      ["Key", "text", (message) => message.extend],
      ...(letters ? [["Error", "text", ({ headers }) => lastLine(headers?.["x-error"] || headers?.["x-reason"] || "").slice(0, EXCERPT)]] : []),
      ["Content", "text code", contentOf],
      ["", "actions", actions],
    ]),
    element("div", { className: "pages" },
      span("quiet", `Oldest first, as of ${readAt.toLocaleTimeString("sv")}`), button("Read again", changed),
      after && linkTo(at(), "First", "button"),
      messages.length > rows.length && linkTo(at(rows.at(-1).id.text), "Next", "button")),
  ];
}
