// The one dialog. An action says there what it will touch, runs once, and then says there what it did.
import { changed, explain, onItsOwn } from "./link.js";
import { button, byId, element, update } from "./view.js";

let planning = 0;

export function showDialog(title, content, buttons, formProperties = {}) {
  const dialog = byId("dialog"), close = () => dialog.close();
  if (!dialog.open) dialog.replaceChildren();
  update(dialog, element("form", { onsubmit: (event) => event.preventDefault(), ...formProperties },
    element("h2", { id: "dialog-title" }, title), content,
    element("div", { className: "buttons", key: "buttons" }, buttons(close))));
  if (!dialog.open) dialog.showModal();
}

export const closeButton = (close, text = "Close") => Object.assign(button(text, close), { key: "close" });

/**
 * `plan(client, values)` gives the `text` to show, and unless there is nothing to do, a `verb` and `run(client)`.
 * That gives the outcome, as text or as `{ text, warn }`. The plan is made anew whenever a field changes.
 */
export function act(title, plan, { fields = () => [], danger = false } = {}) {
  byId("dialog").close();

  function show({ text, verb, run, style = "", over = false, busy = false }) {
    const words = element("p", { id: "dialog-text", key: "text", role: "status", className: style }, text);
    const go = element("button", { key: "go", className: danger ? "danger" : "primary", disabled: !run }, verb ?? title);
    const onsubmit = (event) => {
      event.preventDefault();
      if (run) carryOut(run);
    };
    const buttons = (close) => (busy ? [] : over ? [closeButton(close)] : [closeButton(close, "Cancel"), go]);
    showDialog(title, [...(over || busy ? [] : fields()), words], buttons, { oninput: makePlan, onsubmit });
    byId("dialog").oncancel = busy ? (event) => event.preventDefault() : null;
    if (over) byId("dialog").querySelector("button").focus();
  }

  async function makePlan() {
    const mine = ++planning;
    show({ text: "Looking…", style: "quiet" });
    const values = Object.fromEntries(new FormData(byId("dialog").firstChild));
    const planned = await onItsOwn((client) => plan(client, values)).catch((error) => ({ text: error.message, style: "bad" }));
    if (mine === planning && byId("dialog").open) show(planned);
  }

  async function carryOut(run) {
    planning++;
    show({ text: "Working…", style: "quiet", busy: true });
    const outcome = await onItsOwn(run).catch((error) => ({ text: explain(error), style: "bad" }));
    show({ text: outcome.text ?? outcome, style: outcome.style ?? (outcome.warn ? "warn" : ""), over: true });
    changed();
  }

  makePlan();
}
