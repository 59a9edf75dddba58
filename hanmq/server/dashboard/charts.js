// Line charts of the broker's points: seconds ago, waiting, unacked, and the rates in, out and failed.
import { duration, element, short, span } from "./view.js";

const CHARTS = [["Messages", { 1: "Waiting", 2: "Unacked" }], ["Messages a second", { 3: "In", 4: "Done", 5: "Failed" }]];

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A null is a time when the broker stood still, and no line is drawn through that. */
function line(points, index, seconds, top) {
  const place = (point) => `${(100 - (100 * point[0]) / seconds).toFixed(2)} ${(100 - (100 * point[index]) / top).toFixed(1)}`;
  return points.map((point, at) => (point ? (points[at - 1] ? "L" : "M") + place(point) : "")).join("");
}

function roundedTop(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= most);
}

function chart(points, title, names) {
  const known = points.filter(Boolean), series = Object.entries(names), seconds = Math.max(60, known[0]?.[0] ?? 0);
  const top = roundedTop(Math.max(2, ...known.flatMap((point) => series.map(([index]) => point[index]))));
  const paths = series.map(([index], order) => svgElement("path", { class: `series-${order}`, d: line(points, index, seconds, top) }));
  return element("figure", {}, element("figcaption", {}, title), element("div", { className: "chart" },
    element("div", { className: "axis quiet" }, [top, top / 2, 0].map((tick) => span("", short(tick)))),
    svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
      svgElement("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), ...paths.reverse()),
    element("div", { className: "legend" },
      series.map(([index, name], order) => span(`series-${order}`, `● ${name} ${short(known.at(-1)?.[index] ?? 0)}`)),
      span("quiet", `last ${duration(seconds)}`))));
}

export const charts = (points) => element("div", { className: "charts" }, CHARTS.map((one) => chart(points, ...one)));
