// What was refused.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { answered, table } from "./parts.js";

const loadRejects = (_, signal) => get("rejects", signal);

const COLUMNS = ["sender", "reason", "detail"].map((name) => ({ title: name, class: "prose", cell: (reject) => reject[name] }));

export function rejectsView() {
  const list = (rejects) => table(COLUMNS, rejects, { class: "cards" });
  return { title: "Rejects", body: h("main", {}, h("section", { class: "card" }, h("h1", {}, "Rejects"), answered(ask(loadRejects), list))) };
}
