"use strict";

const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const isNonZero = (key) => run.layers.some((layer) => layer[key]?.some(Boolean));
const FIGURES = [
  { key: "ratio", label: "Update over weight", log: true },
  { key: "grad", label: "Gradient norm", log: true },
  { key: "weight", label: "Weight RMS", log: true },
  { key: "lost", label: "Share lost to rounding", range: [0, 1] },
  { key: "beta2", label: "Kourkoutas beta2" },
  { key: "skipped", label: "Skipped steps so far" },
].filter((figure) => figure.log || isNonZero(figure.key));
const CONFIG = { responsive: true, displayModeBar: false };
const BLUE = "#1f5fbf";
const view = { among: null, sortBy: null, descending: true, layers: [] };

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  if (className) element.className = className;
  return element;
}

// Plotly reads tags in a label, and %{...} in a hover text.
const literal = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const shown = (value) => (value === null ? "" : value === 0 || Math.abs(value) >= 1e-3 ? String(+value.toPrecision(4)) : value.toExponential(2));

function quantile(values, share) {
  const sorted = values.filter((value) => value != null).sort((a, b) => a - b);
  return sorted.length ? sorted[Math.round(share * (sorted.length - 1))] : null;
}

function chart(parent, figure, traces) {
  const log = figure.log && traces.some((trace) => trace.y.some(Boolean));
  const layout = {
    title: { text: figure.label, font: { size: 14 }, x: 0.02 },
    margin: { l: 58, r: 10, t: 30, b: 36 },
    xaxis: { title: { text: "step", standoff: 4 } },
    yaxis: { type: log ? "log" : "linear", exponentformat: "e", nticks: 6, ...(figure.range && { range: [-0.05, 1.05] }) },
    showlegend: traces.filter((trace) => trace.name).length > 1,
    legend: { font: { size: 11 }, bgcolor: "#ffffffb0", x: 1, xanchor: "right" },
  };
  const mode = run.steps.length > 30 ? "lines" : "lines+markers";
  const plain = { x: run.steps, mode, marker: { size: 4 }, hoverinfo: "x+y" };
  parent.pending.push([add(parent, "div"), traces.map((trace) => ({ ...plain, ...trace })), layout]);
}

// A chart takes the size of its cell, which is known only once all cells are there.
function drawCharts(parent, addCharts) {
  for (const earlier of parent.children) Plotly.purge(earlier);
  parent.replaceChildren();
  parent.pending = [];
  addCharts();
  for (const [cell, traces, layout] of parent.pending) Plotly.newPlot(cell, traces, layout, CONFIG);
}

function showFindings() {
  const list = byId("findings");
  for (const finding of run.findings) {
    const card = add(list, "div", "", "finding");
    add(card, "h3", finding.title);
    add(card, "p", finding.evidence);
    const cure = add(card, "p");
    add(cure, "b", "Cure: ");
    finding.cure.split("`").forEach((part, place) => add(cure, place % 2 ? "code" : "span", part));
    if (finding.overrides.length) add(add(card, "p", "Setting: "), "code", finding.overrides.join(" "));
    if (finding.layers.length) {
      add(card, "button", "Show these layers").onclick = () => {
        view.among = finding.layers.map((place) => run.layers[place]);
        showLayers();
        byId("by-layer").scrollIntoView();
      };
    }
  }
  if (!run.findings.length) {
    const card = add(list, "div", "", "finding none");
    add(card, "h3", "No findings");
    add(card, "p", "The steps show none of the faults that this report looks for. It does not see the loss or the images.");
  }
  for (const remark of run.remarks) add(list, "p", remark, "quiet");
}

function showOverview() {
  const parent = byId("overview");
  drawCharts(parent, () => {
    for (const figure of FIGURES) {
      const columns = run.steps.map((_, at) => run.layers.map((layer) => layer[figure.key]?.[at]));
      const drawable = figure.log ? columns.map((column) => column.filter(Boolean)) : columns;
      const at = (share) => drawable.map((column) => quantile(column, share));
      const edge = { mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
      chart(parent, figure, [
        { ...edge, y: at(0.1) },
        { ...edge, y: at(0.9), fill: "tonexty", fillcolor: `${BLUE}28` },
        { y: at(0.5), line: { color: BLUE } },
      ]);
    }
    for (const [key, label] of [["lr", "Learning rate"], ["d", "Prodigy's d"]]) {
      const groups = run.groups.filter((group) => group[key].some((value) => value !== null));
      const traces = groups.map((group) => ({ y: group[key], name: literal(group.name) }));
      if (traces.length) chart(parent, { label, log: key === "d" }, traces);
    }
  });
}

function showLayer(layer) {
  const heading = byId("chosen");
  heading.hidden = false;
  heading.textContent = `${layer.name} (${layer.shape.join(" x ")}, ${layer.dtype}, ${layer.group})`;
  const parent = byId("detail");
  drawCharts(parent, () => {
    for (const figure of FIGURES) chart(parent, figure, [{ y: layer[figure.key] ?? [], line: { color: BLUE } }]);
  });
  parent.scrollIntoView({ block: "nearest" });
}

function showMap() {
  const figure = FIGURES[byId("figure").selectedIndex];
  const rows = view.layers.map((layer) => layer[figure.key] ?? run.steps.map(() => null));
  const z = figure.log ? rows.map((row) => row.map((value) => (value ? Math.log10(value) : null))) : rows;
  const sample = z.flat().filter((_, place, all) => place % Math.ceil(all.length / 20011) === 0);
  const [zmin, zmax] = figure.range ?? [quantile(sample, 0.01), quantile(sample, 0.99)];
  const stride = Math.ceil(view.layers.length / 20);
  const tickvals = view.layers.map((_, place) => place).filter((place) => place % stride === 0);
  const ending = (name) => literal(name.length > 44 ? `…${name.slice(-43)}` : name);
  const trace = {
    type: "heatmap",
    x: run.steps,
    z,
    ...(zmin < zmax && { zmin, zmax }),
    customdata: rows,
    text: view.layers.map((layer) => Array(run.steps.length).fill(literal(layer.name))),
    hovertemplate: "%{text}<br>step %{x}: %{customdata:.3~g}<extra></extra>",
    hoverongaps: false,
    colorscale: "Viridis",
    colorbar: { thickness: 14, title: { text: figure.log ? "log10" : "" } },
  };
  const layout = {
    margin: { r: 10, t: 10, b: 40 },
    xaxis: { title: { text: "step", standoff: 4 }, showgrid: false, zeroline: false },
    yaxis: {
      autorange: "reversed",
      automargin: true,
      showgrid: false,
      zeroline: false,
      tickvals,
      ticktext: tickvals.map((place) => ending(view.layers[place].name)),
      tickfont: { size: 11 },
    },
  };
  Plotly.react("map", [trace], layout, CONFIG);
}

function showTable() {
  const rows = [...view.layers];
  const value = (layer) => layer.medians[view.sortBy] ?? -Infinity;
  if (view.sortBy !== null) rows.sort((a, b) => (value(a) > value(b) ? 1 : value(a) < value(b) ? -1 : 0) * (view.descending ? -1 : 1));
  document.querySelector("tbody").replaceChildren(...rows.map((layer) => layer.row));
}

function showLayers() {
  const wanted = byId("filter").value.toLowerCase();
  view.layers = (view.among ?? run.layers).filter((layer) => layer.name.toLowerCase().includes(wanted));
  byId("count").textContent = `${view.layers.length} of ${run.layers.length} layers`;
  byId("all").hidden = !view.among;
  showMap();
  showTable();
}

function buildTable() {
  const head = document.querySelector("thead tr");
  add(head, "th", "Layer");
  add(head, "th", "Shape");
  FIGURES.forEach((figure, place) => {
    add(byId("figure"), "option", figure.label);
    add(add(head, "th"), "button", `${figure.label} ↕`).onclick = () => {
      view.descending = view.sortBy !== place || !view.descending;
      view.sortBy = place;
      showTable();
    };
  });
  for (const layer of run.layers) {
    layer.medians = FIGURES.map((figure) => quantile(layer[figure.key] ?? [], figure.key === "skipped" ? 1 : 0.5));
    layer.row = document.createElement("tr");
    for (const text of [layer.name, layer.shape.join(" x "), ...layer.medians.map(shown)]) add(layer.row, "td", text);
    layer.row.onclick = () => showLayer(layer);
  }
}

document.title = byId("title").textContent = run.title;
byId("summary").textContent = run.summary;
showFindings();
showOverview();
buildTable();
showLayers();
byId("map").on("plotly_click", (event) => showLayer(view.layers[event.points[0].y]));
byId("figure").onchange = showMap;
byId("filter").oninput = showLayers;
byId("all").onclick = () => {
  view.among = null;
  showLayers();
};
