// Building and updating elements. Whatever came from the broker goes in as a text node.
import { stringifyJSON } from "./hanmq.js";

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (number) => whole.format(number);
export const short = (number) => compact.format(number < 10 ? Math.round(number * 10) / 10 : Math.round(number));

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
  return `${count(value / size)} ${unit}`;
}
export const duration = (seconds) => (seconds == null ? "" : scaled(seconds, [[1, "s"], [60, "min"], [3600, "h"], [86400, "d"]]));
export const bytes = (size) => scaled(size, [[1, "B"], [2 ** 10, "KiB"], [2 ** 20, "MiB"], [2 ** 30, "GiB"]]);

export function excerpt(value) {
  const text = typeof value === "string" ? value : stringifyJSON(value);
  return text.length > 300 ? `${text.slice(0, 300)}…` : text;
}

export function fillTerms(list, terms) {
  const text = JSON.stringify(terms);
  if (list.shown === text) return;
  list.shown = text;
  list.replaceChildren(...terms.map(([term, value]) => element("div", {}, element("dt", {}, term), element("dd", {}, value))));
}

// Rows are kept from one update to the next, so that focus and selected text survive.
// A column has `value`, read at each update, or `make`, which builds its cell's content once.
export class Table {
  #body = element("tbody");
  #rows = new Map();
  #empty;

  constructor(table, keyOf, emptyText, columns) {
    Object.assign(this, { keyOf, columns });
    const heads = columns.map(({ title, style = "" }) => element("th", { scope: "col", className: style.replace("code", "") }, title));
    this.#empty = element("tr", {}, element("td", { colSpan: columns.length, className: "empty quiet" }, emptyText));
    table.append(element("thead", {}, element("tr", {}, ...heads)), this.#body);
  }

  show(items, selected) {
    const focused = document.activeElement;
    const rows = new Map(items.map((item) => [this.keyOf(item), this.#update(item)]));
    for (const [key, row] of this.#rows) if (!rows.has(key)) row.remove();
    this.#rows = rows;
    this.#empty.remove();
    [...rows].forEach(([key, row], index) => {
      row.classList.toggle("selected", key === selected);
      if (this.#body.children[index] !== row) this.#body.insertBefore(row, this.#body.children[index] ?? null);
    });
    if (!items.length) this.#body.append(this.#empty);
    if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
  }

  #update(item) {
    const cell = ({ style = "", make }) => element("td", { className: style }, ...(make ? make(item) : []));
    const row = this.#rows.get(this.keyOf(item)) ?? element("tr", {}, ...this.columns.map(cell));
    this.columns.forEach(({ value }, index) => {
      const content = value?.(item), cell = row.cells[index];
      if (value && content !== cell.textContent) cell.replaceChildren(...[content].flat());
    });
    return row;
  }
}
