// The last two minutes of depth and rates, and line charts of them.
import { element, short } from "./view.js";

const SPAN_MS = 120_000;

export class History {
  samples = [];
  #before;

  add(ready, unacked, totals) {
    const at = Date.now(), before = this.#before;
    // What left is what came in and is no longer there, whichever way it went.
    const now = { at, entered: totals.published, held: ready + unacked, failed: totals.failed };
    if (before && at - before.at < 500) return;
    this.#before = now;
    if (!before) return; // a rate takes two readings
    const seconds = (at - before.at) / 1000;
    const entered = Math.max(0, now.entered - before.entered);
    const left = Math.max(0, entered - (now.held - before.held));
    const failed = Math.max(0, now.failed - before.failed);
    this.samples.push({ at, ready, unacked, in: entered / seconds, out: left / seconds, failed: failed / seconds });
    this.samples = this.samples.filter((sample) => sample.at > at - SPAN_MS);
  }

  latest(field) {
    return this.samples.at(-1)?.[field] ?? 0;
  }

  recent(field) {
    const samples = this.samples.slice(-10);
    return samples.reduce((sum, sample) => sum + sample[field], 0) / (samples.length || 1);
  }
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const plot = (attributes, ...paths) =>
  svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", ...attributes }, ...paths);

const spanOf = (samples) => Math.max(20_000, samples.length ? samples.at(-1).at - samples[0].at : 0);

function line(samples, field, top, index) {
  const end = samples.at(-1)?.at, span = spanOf(samples);
  const points = samples.map((s) => `${(100 - (100 * (end - s.at)) / span).toFixed(1)} ${(100 - (100 * s[field]) / top).toFixed(1)}`);
  return svgElement("path", { class: `series-${index}`, d: points.length ? `M${points.join("L")}` : "" });
}

function roundedTop(samples, fields) {
  const most = Math.max(2, ...samples.flatMap((sample) => fields.map((field) => sample[field])));
  const power = 10 ** Math.floor(Math.log10(most));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= most);
}

export function drawChart(container, history, names) {
  const { samples } = history, fields = Object.keys(names), top = roundedTop(samples, fields);
  const legend = fields.map((field, i) => element("span", { className: `series-${i}` }, `● ${names[field]} ${short(history.latest(field))}`));
  const grid = svgElement("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
  container.replaceChildren(
    element("div", { className: "axis quiet" }, ...[top, top / 2, 0].map((tick) => element("span", {}, short(tick)))),
    plot({ "aria-hidden": "true" }, grid, ...fields.map((field, i) => line(samples, field, top, i))),
    element("div", { className: "legend" }, ...legend, element("span", { className: "quiet" }, `last ${Math.round(spanOf(samples) / 1000)} s`)),
  );
}

export function sparkline({ samples }) {
  return plot({ class: "spark", "aria-hidden": "true" }, line(samples, "ready", roundedTop(samples, ["ready"]), 0));
}
