// Draws the page as one function of its URL and the latest answers, and keeps those fresh.

import { askAgain, keepingOnlyAsked, refreshDue, tokenError, whenAnswered } from "./answers.js";
import { now, readClock, signIn } from "./api.js";
import { banner } from "./banner.js";
import { h, render } from "./dom.js";
import { exploreView } from "./explore.js";
import { dateTime, setZone, zoneAt } from "./format.js";
import { message, tabs } from "./parts.js";
import { rejectsView } from "./rejects.js";
import { sendersView } from "./senders.js";
import { sqlView } from "./sql.js";
import { change, link, readState } from "./state.js";

// A view takes the state, and returns {title, body}.
const VIEWS = [
  { name: "", label: "Explore", draw: exploreView },
  { name: "sql", label: "SQL", draw: sqlView, isStill: true },
  { name: "senders", label: "Senders", draw: sendersView },
  { name: "rejects", label: "Rejects", draw: rejectsView },
];
const PULSE_MS = 2000;
const SELECTION_MS = 60_000;

let contact; // {error, at}: whether the collector answers, and when it last did.
let drawnUrl;
let isPressed = false;
let selectedAt;

// A refresh would take away the text that someone is about to copy.
const isSelecting = () => performance.now() - selectedAt < SELECTION_MS;

function header(state, view) {
  const isLive = state.live === "on";
  // The time of a pause is in the URL, so that a link gives the same chart.
  const onchange = () => change(isLive ? { live: "off", at: new Date(now()).toISOString() } : { live: "on", at: "" });
  return h("header", {},
    h("a", { class: "brand", href: "#" }, h("img", { src: "icon.svg", alt: "" }), h("span", {}, "pbtwist")),
    tabs(VIEWS, view.name, (name) => link({ view: name, sort: "", rows: undefined, sender: undefined, reason: undefined, find: undefined })),
    h("button", { class: "zone", title: "Switch between your time zone and UTC", onclick: () => change({ zone: state.zone ? "" : "utc" }) },
      zoneAt(now())),
    !view.isStill && h("label", { class: "live" },
      h("input", { type: "checkbox", checked: isLive, onchange }),
      "Live", isLive && isSelecting() && h("em", {}, "waits while text is selected")));
}

function signInForm(error) {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.elements.token.value);
    event.target.reset();
    askAgain();
  };
  return h("form", { class: "card notice", onsubmit },
    h("h1", {}, "This collector needs its token"),
    h("p", {}, "It is in the file that ", h("code", {}, "read_token_file"), " or ", h("code", {}, "token_file"),
      " names. This tab keeps it until you close the tab."),
    error.message && message("error", error.message),
    h("input", { name: "token", type: "password", "aria-label": "Token", autocomplete: "current-password", pattern: "\\s*[!-~]+\\s*", required: true }),
    h("button", { class: "primary" }, "Sign in"));
}

// If a view can't be drawn, the one before it must not stay there under the new URL.
function guarded(view, state) {
  try {
    return view.draw(state);
  } catch (error) {
    reportError(error);
    return { body: h("main", {}, message("error", `The page can't show this view: ${error.message}`)) };
  }
}

function page(state) {
  const view = VIEWS.find(({ name }) => name === state.view) ?? VIEWS[0];
  const { title, body } = contact.at ? guarded(view, state) : {};
  const losses = contact.at && banner();
  const refusal = tokenError();
  document.title = title && !refusal ? `${title} · pbtwist` : "pbtwist";
  return [
    header(state, view),
    contact.error && h("p", { id: "away", role: "alert" }, "The collector does not answer. ",
      contact.at && `Nothing here is newer than ${dateTime(contact.at)}. `, "The page keeps trying."),
    refusal ? signInForm(refusal) : [losses, h("div", { id: "view", key: view.name, class: contact.error && "stale" }, body)],
  ];
}

function draw() {
  if (!contact) return;
  const isNewUrl = drawnUrl !== location.href;
  drawnUrl = location.href;
  const state = readState();
  setZone(state.zone);
  render(document.body, keepingOnlyAsked(() => page(state)), isNewUrl);
}

// What is under the pointer must stay there until the click is over.
const drawUnlessPressed = () => isPressed || draw();

// A query may rightly take minutes, so it is this small request that tells whether the collector hangs.
async function pulse() {
  if (!document.hidden || !contact) {
    const wasAway = contact?.error;
    contact = await readClock().then(() => ({ at: now() }), (error) => ({ ...contact, error }));
    if (wasAway && !contact.error) askAgain(({ latest, every }) => latest.error || latest.isLoading || (every < Infinity && readState().live === "on"));
    if (wasAway || contact.error || !drawnUrl) queueMicrotask(draw);
  }
  setTimeout(pulse, PULSE_MS);
}

whenAnswered(drawUnlessPressed);
addEventListener("hashchange", draw);
addEventListener("redraw", draw);
addEventListener("pointerdown", (event) => { isPressed = event.button === 0 && !event.target.closest("select"); }, true);
for (const end of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(end, () => isPressed && setTimeout(() => { isPressed = false; draw(); }));
}
document.addEventListener("selectionchange", () => {
  const was = isSelecting();
  selectedAt = getSelection().isCollapsed ? undefined : performance.now();
  if (was !== isSelecting()) drawUnlessPressed();
});
setInterval(() => {
  if (!document.hidden && !contact?.error && !tokenError()) refreshDue({ isLive: readState().live === "on", isSelecting: isSelecting() });
}, 250);
pulse();
