// Lines over time, drawn by Plotly.

import { element, fill, localTime } from "./old-dom.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const short = (value) => compact.format(value).replace("B", "G").replace("K", "k"); // SI, as on the axis

// Plotly reads a few HTML tags in any text.
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export class Chart {
  #plotly;
  #colours = new Map();
  #dragging = false;

  constructor(canvas, legend, { zoom, pick }) {
    Object.assign(this, { canvas, legend, zoom, pick });
    canvas.addEventListener("pointerdown", () => { this.#dragging = true; }, true);
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => { this.#dragging = false; });
    // It is large, so the rest of the page doesn't wait for it.
    this.#plotly = new Promise((resolve, reject) => document.head.append(element("script", {
      src: "plotly.min.js",
      onload: () => resolve(window.Plotly),
      onerror: () => reject(new Error("The chart library did not load; reload the page.")),
    })));
  }

  // Each line is {id, name, tags, times, values}. Times are in milliseconds, and `bucket` in seconds.
  async draw(lines, [from, to], bucket, fromZero, signal) {
    const Plotly = await this.#plotly;
    signal.throwIfAborted();
    if (this.#dragging) return;
    const style = getComputedStyle(this.canvas);
    const [soft, rule, card, text] = ["--soft", "--line", "--card", "--text"].map((name) => style.getPropertyValue(name));
    const colours = this.#colour(lines, style.getPropertyValue("--lines").trim().split(/\s+/));

    const traces = lines.map((line, place) => ({
      ...withGaps(line, bucket),
      type: "scatter", mode: "lines+markers", name: inert(line.name),
      line: { color: colours[place], width: 1.6 },
      hovertemplate: "%{x}<br><b>%{y:,.6~r}</b>  %{fullData.name}<extra></extra>",
    }));
    const axis = { gridcolor: rule, zerolinecolor: rule, automargin: true };
    const layout = {
      margin: { t: 8, r: 8, b: 24, l: 44 }, showlegend: false, dragmode: "zoom", hovermode: "closest",
      paper_bgcolor: card, plot_bgcolor: card, font: { family: style.fontFamily, size: 12, color: soft },
      hoverlabel: { bgcolor: card, font: { family: style.fontFamily, color: text }, align: "left" },
      xaxis: { ...axis, type: "date", range: [localTime(from), localTime(to)] },
      yaxis: { ...axis, fixedrange: true, exponentformat: "SI", rangemode: fromZero ? "tozero" : "normal" },
    };
    const isNew = !this.canvas.data;
    await Plotly.react(this.canvas, traces, layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    if (isNew) {
      this.canvas.on("plotly_relayout", (event) => {
        const ends = [0, 1].map((end) => event[`xaxis.range[${end}]`]);
        if (ends.every(Boolean)) this.zoom(...ends.map(parseLocal));
      });
    }
    fill(this.legend, lines.map((line, place) => element("button", { title: ["Show only", ...line.tags.map((tag) => tag.join(" = "))].join("\n"), onclick: () => this.pick(line) },
      element("i", { style: `background: ${colours[place]}` }), element("span", {}, line.name),
      element("b", {}, short(line.values.at(-1))))));
  }

  // A line keeps its colour for as long as it is shown.
  #colour(lines, palette) {
    this.#colours = new Map([...this.#colours].filter(([id]) => lines.some((line) => line.id === id)));
    for (const { id } of lines) {
      const used = new Set(this.#colours.values());
      if (!this.#colours.has(id)) this.#colours.set(id, [...lines.keys()].find((place) => !used.has(place)));
    }
    return lines.map(({ id }) => palette[this.#colours.get(id) % palette.length]);
  }
}

// Plotly leaves off the end of a time where it is zero.
const parseLocal = (text) => new Date((text + "0000-01-01 00:00:00".slice(text.length)).replace(" ", "T")).getTime();

// A silence much longer than the line's usual step breaks the line. A point that stands alone gets a dot.
function withGaps({ times, values }, bucket) {
  const steps = times.slice(1).map((time, place) => time - times[place]);
  const usual = steps.toSorted((a, b) => a - b)[steps.length >> 1] ?? bucket * 1000;
  const joined = (place) => steps[place] <= 3 * usual && Number.isFinite(values[place] + values[place + 1]);
  const x = [], y = [], size = [];
  times.forEach((time, place) => {
    const points = place && !joined(place - 1) ? [null, values[place]] : [values[place]];
    for (const value of points) {
      x.push(localTime(time));
      y.push(value);
      size.push(joined(place - 1) || joined(place) ? 0 : 6);
    }
  });
  return { x, y, marker: { size, opacity: 1, line: { width: 0 } } };
}
