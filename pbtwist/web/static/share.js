// Buttons that copy the view as a link or as a command.

import { h, redraw } from "./dom.js";
import { link } from "./state.js";

let copied;

export function shareButtons(command, changes = {}) {
  const button = (id, label, text) => h("button", {
    id, type: "button", disabled: !text,
    onclick: () => { copied = { text, url: location.href, key: performance.now() }; redraw(); },
  }, label);
  return [button("copy-link", "Copy link", new URL(link(changes), location).href), button("copy-command", "Copy as command", command)];
}

// The newer way to reach the clipboard works only on localhost and with https.
function copy(box) {
  box.select();
  document.execCommand("copy");
}

export function copiedText() {
  if (copied?.url !== location.href) return undefined;
  return h("label", { id: "copied", key: copied.key }, h("span", { class: "soft" }, "Copied"),
    h("textarea", { readonly: true, rows: 2, value: copied.text, onmount: copy }));
}
