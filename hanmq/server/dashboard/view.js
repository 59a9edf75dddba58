// Building elements, and updating the page from them. Whatever came from the broker goes in as a text node.
import { stringifyJSON } from "./hanmq.js";

export const byId = (id) => document.getElementById(id);

/** A child that is false or null is left out. `key` names an element among its siblings, and `update` leaves alone what is inside one that `keepsChildren`. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const HANDLERS = ["onclick", "oninput", "onsubmit"];

/** Give an element these children, keeping the nodes that it has, and so the focus, typed text and selections. */
export function update(parent, ...children) {
  const keyed = new Map([...parent.childNodes].map((node) => [node.key, node]));
  const fresh = [...element("div", {}, ...children).childNodes];
  fresh.forEach((node, index) => {
    const here = parent.childNodes[index], old = node.key === undefined ? here?.key === undefined && here : keyed.get(node.key);
    const kept = old?.nodeName === node.nodeName ? makeLike(old, node) : node;
    if (kept !== here) parent.insertBefore(kept, here ?? null);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

function makeLike(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return old.data === fresh.data ? old : Object.assign(old, { data: fresh.data });
  if (old.defaultValue !== fresh.defaultValue && old !== document.activeElement) old.value = fresh.defaultValue;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of HANDLERS) old[name] = fresh[name];
  if (!fresh.keepsChildren) update(old, ...fresh.childNodes);
  return old;
}

// Numbers and text.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (number) => whole.format(number);
export const short = (number) => compact.format(number < 10 ? Math.round(number * 10) / 10 : Math.round(number));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const quoted = (name) => `“${name}”`;
export const asText = (value) => (typeof value === "string" ? value : stringifyJSON(value));

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
  return `${count(value / size)} ${unit}`;
}
export const duration = (seconds) => (seconds == null ? "" : scaled(seconds, [[1, "s"], [60, "min"], [3600, "h"], [86400, "d"]]));
export const bytes = (size) => scaled(size, [[1, "B"], [2 ** 10, "KiB"], [2 ** 20, "MiB"], [2 ** 30, "GiB"]]);

/** A publisher's date may be anything. */
export function localTime(date) {
  const time = typeof date === "string" && /^\d{4}-\d\d-\d\dT/.test(date) && new Date(date);
  return time && !isNaN(time) ? time.toLocaleString("sv") : asText(date);
}

// Parts of a screen.

/** The address of a screen. All that a reload must keep is in it. */
export function address(screen, parameters = {}) {
  const query = `${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
  return `#${screen}${query && "?"}${query}`;
}

export const span = (className, ...children) => element("span", { className }, ...children);
export const button = (text, onclick, className = "") => element("button", { type: "button", className, onclick }, text);
export const linkTo = (href, text, className = "") => element("a", { href, className }, text);
export const queueLink = (name) => linkTo(address("queue", { name }), name);
export const field = (label, input) => element("label", {}, label, input);
export const textInput = (name, properties) => element("input", { name, autocapitalize: "off", spellcheck: false, ...properties });

export function card(title, tools, ...content) {
  return element("section", { className: "card", key: [title].flat()[0] },
    element("div", { className: "bar" }, element("h2", {}, title), tools), ...content);
}

export function terms(className, pairs) {
  return element("dl", { className }, pairs.map(([term, value]) => element("div", {}, element("dt", {}, term), element("dd", {}, value))));
}

/** A column is its title, its style and how to fill its cell. On a phone each row of a `stacked` table is a block. */
export function table({ id, rows, keyOf, empty, stacked = true }, columns) {
  if (!rows.length) return element("p", { id, className: "empty quiet" }, empty);
  const cell = (row) => ([title, style, fill]) => {
    const made = element("td", { className: style }, fill(row));
    if (typeof title === "string") made.dataset.label = title;
    return made;
  };
  return element("table", { id, className: stacked ? "stacked" : "" },
    element("thead", {}, element("tr", {}, columns.map(([title, style]) => element("th", { scope: "col", className: style }, title)))),
    element("tbody", {}, rows.map((row) => element("tr", { key: keyOf(row) }, columns.map(cell(row))))));
}

const STATES = {
  paused: ["Paused", "warn"], full: ["Full", "bad"], no_consumer: ["No consumer", "warn"], stuck: ["Stuck", "bad"],
  failing: ["Failing", "bad"], losing: ["Losing", "bad"], slow: ["Slow", "warn"], ok: ["OK", "good"],
};
export const statusPill = ({ status }) => span(`pill ${STATES[status][1]}`, STATES[status][0]);
export const depthOf = (queue) => queue.ready + queue.unacked + queue.delayed;
export const tagOf = ({ settings, temporary }) => (settings.retain ? "stream" : temporary ? "temporary" : "");
