// Who is sending, and what was refused.

import { get } from "./old-api.js";
import { $, fill, grid, localTime } from "./old-dom.js";

const MOST_SENDERS = 1000;
const relative = new Intl.RelativeTimeFormat("en");

function ago(microseconds) {
  const seconds = Math.max(0, Date.now() / 1000 - microseconds / 1e6);
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds >= size) ?? [1, "second"];
  return relative.format(-Math.floor(seconds / size), unit);
}

const when = (microseconds) => localTime(microseconds / 1000).slice(0, 19);

function draw(title, note, columns, rows) {
  const [heading, paragraph, holder] = $("status").children;
  heading.textContent = title;
  paragraph.textContent = note;
  fill(holder, rows.length ? [grid(columns, rows)] : []);
}

export async function showSenders(signal) {
  const senders = await get("senders", signal);
  const minutesSilent = (sender) => Math.floor(Math.max(0, Date.now() - sender.last_seen / 1000) / 60_000);
  senders.sort((a, b) => minutesSilent(b) - minutesSilent(a) || a.address.localeCompare(b.address, "en", { numeric: true }));
  const shown = senders.length > MOST_SENDERS ? `These are ${MOST_SENDERS} of ${senders.length}. ` : "";
  draw("Senders", senders.length ? `${shown}Those silent longest come first.` : "Nothing has arrived yet.",
    [{ title: "Address" }, { title: "Last heard" }, { title: "At" }, { title: "Messages since the collector started", number: true }],
    senders.slice(0, MOST_SENDERS).map((each) => [each.address, ago(each.last_seen), when(each.last_seen), each.messages.toLocaleString("en")]));
}

export async function showRejects(signal) {
  const rejects = await get("rejects", signal);
  const note = "The newest messages that could not be used. The command “pbtwist rejects” shows their bytes, and can try them again.";
  draw("Rejects", rejects.length ? note : "No message has been refused.",
    [{ title: "Arrived" }, { title: "Sender" }, { title: "Reason" }, { title: "Detail" }, { title: "Bytes", number: true }],
    rejects.map((each) => [when(each.arrived), each.sender, each.reason, each.detail, each.size.toLocaleString("en")]));
}
