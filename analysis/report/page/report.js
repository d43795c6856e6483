"use strict";
// Builds the page from the report's data. Names come from the model, so they are only ever set as text.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const layers = report.layers.map((layer, index) => ({ ...layer, index }));
const timed = report.estimated_ms != null;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const ms = (value) => `${value.toFixed(value < 0.1 ? 3 : 2)} ms`;
const db = (value) => (value >= 200 ? "identical" : `${value.toFixed(1)} dB`);
const percent = (share) => `${+(100 * share).toPrecision(3)}%`;
const errorShare = (ratioDb) => Math.min(10 ** (-ratioDb / 20), 1);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const kind = (layer) => (layer.device === "cpu" ? "cpu" : layer.bits === 16 ? "wide" : "accelerator");

function quantity(count, unit = "") {
  const [prefix, factor] = [["G", 1e9], ["M", 1e6], ["k", 1e3]].find(([, size]) => count >= size) ?? ["", 1];
  return `${+(count / factor).toPrecision(3)} ${prefix}${unit}`.trim();
}

// Fills a section, or hides it if there is nothing to show.
function show(id, content) {
  if (content) byId(id).replaceChildren(content);
  else byId(id).closest("section").hidden = true;
}

// A column is [heading, key, format]. Those with a format hold figures. A click on a heading sorts by it.
function table(rows, columns) {
  if (!rows.length) return null;
  columns = columns.filter(([, key]) => rows.some((row) => row[key] != null && row[key] !== ""));
  const cell = (row, [, key, format]) =>
    html("td", format ? { class: "figure" } : {}, row[key] == null ? "" : (format ?? String)(row[key]));
  const lines = rows.map((row) =>
    html("tr", "index" in row ? { "data-layer": row.index } : {}, columns.map((column) => cell(row, column))));
  const body = html("tbody", {}, lines);
  const headings = columns.map(([heading, key, format]) => {
    const th = html("th", format ? { class: "figure" } : {}, html("button", {}, heading));
    th.onclick = () => {
      const before = th.getAttribute("aria-sort");
      const sign = (before ? before === "descending" : !format) ? 1 : -1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      th.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const compare = (a, b) => (a == null) - (b == null) || sign * ((a > b) - (a < b));
      const order = [...rows.keys()].sort((a, b) => compare(rows[a][key], rows[b][key]));
      for (const position of order) body.append(lines[position]);
    };
    return th;
  });
  return html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
}

// Axes for `count` slots across and values from 0 to `largest` up. `marks` gets the two scales.
function chart(count, largest, format, caption, marks, height = 130) {
  const [width, left, top, bottom] = [Math.max(byId("tiles").clientWidth - 30, 400), 62, 8, height - 18];
  const decade = 10 ** Math.floor(Math.log10(largest || 1));
  const ceiling = decade * [1, 2, 3, 4, 6, 8, 10].find((step) => step * decade >= largest * 0.9999);
  const x = (slot) => left + ((width - left) * slot) / count;
  const y = (value) => bottom - ((bottom - top) * value) / ceiling;
  const grid = [0, ceiling / 2, ceiling].flatMap((value) => [
    svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const label = svg("text", { x: left, y: height - 3 }, caption);
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img" }, grid, label, marks(x, y));
}

// One bar per layer, and a line if `lineOf` is given.
function layerChart(barOf, classOf, format, lineOf = () => null) {
  const largest = layers.reduce((most, layer) => Math.max(most, barOf(layer) ?? 0, lineOf(layer) ?? 0), 0);
  if (!largest) return null;
  return chart(layers.length, largest, format, `${counted(layers.length, "layer")}, in the order they run`, (x, y) => {
    const step = x(1) - x(0);
    const points = layers.filter((layer) => lineOf(layer) != null).map((layer) => [x(layer.index + 0.5), y(lineOf(layer))]);
    const bars = layers.flatMap((layer) => {
      const [value, at] = [barOf(layer) ?? 0, x(layer.index)];
      return [
        svg("rect", { class: classOf(layer), x: at + step * 0.1, width: Math.max(step * 0.8, 1), y: y(value), height: y(0) - y(value) }),
        svg("rect", { class: "slot", "data-layer": layer.index, x: at, width: step, y: 0, height: y(0) },
          svg("title", {}, `${layer.name}: ${format(value)}`)),
      ];
    });
    return [...bars, svg("polyline", { class: "total", points: points.join(" ") })];
  });
}

function memoryChart({ buffers = [], arena_bytes: arena }) {
  if (!buffers.length || !arena) return null;
  const steps = buffers.reduce((last, buffer) => Math.max(last, buffer.last), 0) + 1;
  const caption = `${counted(steps, "step")} of the deployed graph; each box is a buffer, at its offset, while it is alive`;
  return chart(steps, arena, (bytes) => quantity(bytes, "B"), caption, (x, y) =>
    buffers.map(({ name, offset, bytes, first, last }) =>
      svg("rect", { class: "buffer accelerator", x: x(first), width: x(last + 1) - x(first), y: y(offset + bytes), height: y(0) - y(bytes) },
        svg("title", {}, `${name}: ${quantity(bytes, "B")}`))), 170);
}

function tiles() {
  const tile = (name, value, note) => html("div", { class: "tile" }, html("span", {}, name), html("b", {}, value), html("span", {}, note));
  const offloaded = layers.filter((layer) => layer.subgraph).length;
  const share = report.total_macs ? report.offloaded_macs / report.total_macs : offloaded / (layers.length || 1);
  const whole = report.total_macs ? quantity(report.total_macs, "MACs") : counted(layers.length, "layer");
  const scored = report.validation;
  const ratios = (report.fidelity?.outputs ?? []).map((output) => output.sqnr_db);
  return [
    tile(report.has_accelerator ? "Offloaded" : "In integers", percent(share < 1 ? Math.min(share, 0.999) : 1), `of ${whole}; ${counted(report.subgraphs.length, "subgraph")}`),
    timed ? tile("Estimated latency", ms(report.estimated_ms), `${ms(report.estimated_cpu_only_ms)} on Arm alone`) : [],
    tile("Estimated memory", quantity(report.estimated_weight_bytes + report.estimated_activation_bytes, "B"),
      `${quantity(report.estimated_weight_bytes, "B")} of it weights`),
    ratios.length ? tile("Measured signal to error", db(Math.min(...ratios)), "of the worst output") : [],
    scored ? tile(`Measured ${scored.metric}`, scored.points.toFixed(1), `source model ${scored.source_points.toFixed(1)}; ${counted(scored.samples, "sample")}`) : [],
  ].flat();
}

function samples() {
  const figure = (caption, { picture, lines }) =>
    html("figure", {}, html("figcaption", {}, caption), html("img", { src: picture, alt: caption }), html("pre", {}, lines.join("\n")));
  const figures = report.samples.flatMap(({ name, source, bundle }) => [figure(`${name}: source model`, source), figure("bundle", bundle)]);
  return figures.length ? html("div", { class: "samples" }, figures) : null;
}

// A large network's picture draws a run of layers as one box, named after the first.
function boxOf(index) {
  while (!byId(`layer${index}`)) index -= 1;
  return byId(`layer${index}`);
}

function pick(index) {
  const [layer, box, pane] = [layers[index], boxOf(index), byId("picture")];
  document.querySelectorAll(".picked").forEach((node) => node.classList.remove("picked"));
  for (const node of [box, ...document.querySelectorAll(`[data-layer="${index}"]`)]) node.classList.add("picked");
  const lines = [
    `${layer.op_type} [${layer.shape.join(", ")}] on ${layer.subgraph ?? "the CPU"}, ${layer.bits}-bit` +
      (timed ? `, estimated ${ms(layer.estimated_ms)}` : ""),
    layer.fused.length && `Fused with ${layer.fused.join(", ")}`,
    layer.reason && `On the CPU because ${layer.reason}${layer.remedy ? `; ${layer.remedy}` : ""}`,
    layer.rewritten && `Rewritten to fit, because ${layer.rewritten}`,
    layer.sqnr_db != null && `Signal to error: ${db(layer.sqnr_db)}`,
  ];
  byId("details").replaceChildren(html("b", {}, layer.name), ...lines.filter(Boolean).map((line) => html("div", {}, line)));
  byId("details").hidden = false;
  const [at, frame] = [box.getBoundingClientRect(), pane.getBoundingClientRect()];
  if (at.top < frame.top || at.bottom > frame.bottom || at.left < frame.left || at.right > frame.right)
    pane.scrollBy(at.x + at.width / 2 - frame.x - frame.width / 2, at.y - frame.y - frame.height / 2);
}

function setUpPicture() {
  const pane = byId("picture"), picture = pane.querySelector("svg"), natural = (picture.viewBox.baseVal.width * 4) / 3;
  let width = Math.max(Math.min(natural, pane.clientWidth - 20), natural * 0.4);
  const zoom = (factor) => {
    picture.style.width = `${(width *= factor)}px`;
    pane.scrollTo((width - pane.clientWidth) / 2, pane.scrollTop * factor);
  };
  byId("zoom-in").onclick = () => zoom(1.3);
  byId("zoom-out").onclick = () => zoom(1 / 1.3);
  zoom(1);
  const first = picture.querySelector("#input0, .node")?.getBoundingClientRect();
  if (first) pane.scrollBy(first.x + first.width / 2 - pane.getBoundingClientRect().x - pane.clientWidth / 2, 0);
}

function setUpTables() {
  const named = [["Layer", "name"], ["Type", "op_type"]];
  const fallbacks = layers.filter((layer) => layer.device === "cpu" && (layer.computes || layer.estimated_fallback_ms));
  show("fallbacks", table(fallbacks.sort((a, b) => b.estimated_fallback_ms - a.estimated_fallback_ms),
    [...named, ["Rule", "rule"], ["Reason", "reason"], ["Estimated cost", "estimated_fallback_ms", ms]]));
  show("advice", table(report.advice, [["Change", "change"], ["Estimated gain", "estimated_gain_ms", ms]]));
  show("outputs", table(report.fidelity?.outputs ?? [],
    [["Output", "name"], ["Signal to error", "sqnr_db", db], ["Cosine", "cosine", (cosine) => cosine.toFixed(4)],
      ["Top-1 agreement", "top1_agreement", percent], ["Judged by", "basis"]]));
  show("widened", table(report.widened, [["Layer", "name"], ["Why", "reason"]]));
  show("subgraphs", table(report.subgraphs, [
    ["Name", "name"], ["Layers", "layers", String], ["Inputs", "inputs", String], ["Outputs", "outputs", String],
    ["MACs", "macs", quantity], ["Estimated time", "estimated_ms", ms], ["Of which hand-over", "estimated_handover_ms", ms],
  ]));
  show("layers", table(layers.map((layer) => ({ ...layer, where: layer.subgraph ?? `CPU: ${layer.rule}` })), [
    ["#", "index", String], ...named, ["Runs on", "where"], ["Bits", "bits", String], ["MACs", "macs", quantity],
    ["Estimated time", "estimated_ms", ms], ["Signal to error", "sqnr_db", db], ["To own error", "added_db", db],
  ]));
  byId("filter").oninput = ({ target }) => {
    for (const row of byId("layers").querySelectorAll("tbody tr"))
      row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(target.value.toLowerCase()));
  };
}

byId("setting").textContent =
  `${report.has_accelerator ? `Simulated ${report.soc}` : "A CPU with no accelerator"}, ${report.bits} bits, policy ${report.policy}. ` +
  (timed ? "Times are estimates for the SoC; none was measured on a board." : "`offramp bench` or the kit's runner gives its time.");
byId("tiles").append(...tiles());
byId("notices").append(...[...(report.fidelity?.warnings ?? []), ...report.notices].map((text) => html("li", {}, text)));
byId("method").textContent = [report.fidelity?.method, report.fidelity?.metric &&
  `${report.fidelity.metric}: ${percent(report.fidelity.agreement)}`].filter(Boolean).join("; ");
byId("memory-note").textContent =
  `estimated size of the tensors that are alive at each layer` +
  (report.on_chip_bytes ? `; the chip holds ${quantity(report.on_chip_bytes, "B")}` : "");
byId("arena-note").textContent = Object.entries(report.memory)
  .filter(([key, bytes]) => key.endsWith("_bytes") && bytes)
  .map(([key, bytes]) => `${key.replace("_bytes", "")} ${quantity(bytes, "B")}`)
  .join(", ")
  .replace(/^./, "In the bundle: $&");
const shareOf = (key) => (layer) => (layer[key] == null || layer[key] >= 200 ? null : errorShare(layer[key]));
show("time-chart", layerChart((layer) => layer.estimated_ms, kind, ms));
show("error-chart", layerChart(shareOf("added_db"), () => "error", percent, shareOf("sqnr_db")));
show("live-chart", layerChart((layer) => layer.estimated_live_bytes, kind, (bytes) => quantity(bytes, "B")));
byId("memory-chart").append(memoryChart(report.memory) ?? "");
show("samples", samples());
setUpTables();
setUpPicture();
document.addEventListener("click", ({ target }) => {
  const index = target.closest("[data-layer]")?.dataset.layer ?? target.closest(".node")?.id.match(/^layer(\d+)$/)?.[1];
  if (index !== undefined) pick(+index);
});
