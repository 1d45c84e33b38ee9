"use strict";

const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const isNonZero = (key) => run.layers.some((layer) => layer[key]?.some(Boolean));
const FIGURES = [
  { key: "change", label: "Change to the model", log: true, optional: true, share: true },
  { key: "ratio", label: "Update over weight", log: true },
  { key: "grad", label: "Gradient norm", log: true },
  { key: "weight", label: "Weight RMS", log: true },
  { key: "lost", label: "Share lost to rounding", range: [0, 1] },
  { key: "beta2", label: "Kourkoutas beta2" },
  { key: "skipped", label: "Skipped steps so far" },
].filter((figure) => (figure.log && !figure.optional) || isNonZero(figure.key));
const CONFIG = { responsive: true, displayModeBar: false };
const BLUE = "#1f5fbf";
// Beside its own tiny size, any step of a matrix that starts at zero is large. One median would mix the two kinds.
const startsAtZero = (layer) => layer.shape.length > 1 && layer.weight?.[0] === 0;
const KINDS = [
  { name: "others", color: BLUE, layers: run.layers.filter((layer) => !startsAtZero(layer)) },
  { name: "from zero (LoRA B)", color: "#b45309", layers: run.layers.filter(startsAtZero) },
].filter((kind) => kind.layers.length);
const view = { among: null, sortBy: null, descending: true, layers: [] };

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  if (className) element.className = className;
  return element;
}

// Plotly reads tags in a label, and %{...} in a hover text.
const literal = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const shown = (value) =>
  value === null ? "" : value === 0 || Math.abs(value) >= 1e-3 ? String(+value.toPrecision(4)) : value.toExponential(2);

function quantile(values, share) {
  const sorted = values.filter((value) => value != null).sort((a, b) => a - b);
  return sorted.length ? sorted[Math.round(share * (sorted.length - 1))] : null;
}

function chart(parent, figure, traces) {
  const log = figure.log && traces.some((trace) => trace.y.some(Boolean));
  const drawn = traces.flatMap((trace) => trace.y).filter(Boolean);
  const decades = Math.log10(quantile(drawn, 1) / quantile(drawn, 0));
  const layout = {
    title: { text: figure.label, font: { size: 14 }, x: 0.02, y: 0.98 },
    margin: { l: 64, r: 10, t: 46, b: 36 },
    xaxis: { title: { text: "step", standoff: 4 } },
    yaxis: {
      type: log ? "log" : "linear",
      tickformat: figure.share ? ".2~p" : log || quantile(drawn, 1) < 0.01 ? ".2~e" : ".4~g",
      nticks: 5,
      ...(log && decades > 0.5 && decades < 2.5 && { dtick: "D2" }), // or it labels every digit
      ...(figure.range && { range: [-0.05, 1.05] }),
    },
    showlegend: traces.filter((trace) => trace.name).length > 1,
    legend: { font: { size: 10 }, orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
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

function showLosses({ kind, title, text, caveat, scores, best, last }) {
  const card = add(byId("length"), "div", "", kind === "right" ? "finding none" : "finding");
  add(card, "h3", title);
  add(card, "p", text);
  add(card, "p", caveat, "quiet");
  const line = (points, key) => ({
    x: points.map((point) => point.step),
    y: points.map((point) => point[key]),
    mode: "lines+markers",
    line: { color: BLUE },
  });
  const mark = (point, name, marker) => (point ? [{ ...line([point], "loss"), mode: "markers", name, marker }] : []);
  const parent = byId("losses");
  drawCharts(parent, () => {
    chart(parent, { label: "Held-out loss" }, [
      { ...line(scores, "loss"), name: "scored on the way" },
      ...mark(best, "best", { color: "#15803d", size: 14, symbol: "star" }),
      ...mark(last, "last weights", { color: "#c2410c", size: 9, symbol: "x" }),
    ]);
    const trained = scores.filter((score) => score.training !== null);
    if (trained.length) chart(parent, { label: "Mean training loss between scores" }, [line(trained, "training")]);
  });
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
  if (run.layers.length && !run.findings.length) {
    const card = add(list, "div", "", "finding none");
    add(card, "h3", "No findings");
    add(card, "p", "The steps show none of the faults that this report looks for. It does not see the images.");
  }
  for (const remark of run.remarks) add(list, "p", remark, "quiet");
}

function spread({ name, color, layers }, figure) {
  const columns = run.steps.map((_, at) => layers.map((layer) => layer[figure.key]?.[at]));
  const drawable = figure.log ? columns.map((column) => column.filter(Boolean)) : columns;
  const at = (share) => drawable.map((column) => quantile(column, share));
  const edge = { mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  return [
    { ...edge, y: at(0.1) },
    { ...edge, y: at(0.9), fill: "tonexty", fillcolor: `${color}28` },
    { y: at(0.5), line: { color }, name },
  ];
}

function showOverview() {
  const parent = byId("overview");
  drawCharts(parent, () => {
    for (const figure of FIGURES) {
      if (figure.key === "skipped") {
        const most = run.steps.map((_, at) =>
          quantile(
            run.layers.map((layer) => layer.skipped?.[at] ?? 0),
            1,
          ),
        );
        chart(parent, { label: "Most skipped steps of any layer" }, [{ y: most, line: { color: BLUE } }]);
      } else {
        chart(
          parent,
          figure,
          (figure.share ? [{ color: BLUE, layers: run.layers }] : KINDS).flatMap((kind) => spread(kind, figure)),
        );
      }
    }
    for (const [key, label] of [
      ["lr", "Learning rate"],
      ["d", "Prodigy's d"],
    ]) {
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
    for (const figure of FIGURES)
      chart(parent, figure, [
        { y: layer[figure.key] ?? run.steps.map(() => (figure.key === "skipped" ? 0 : null)), line: { color: BLUE } },
      ]);
  });
  parent.scrollIntoView({ block: "nearest" });
}

function showMap() {
  const figure = FIGURES[byId("figure").selectedIndex];
  const rows = view.layers.map((layer) => layer[figure.key] ?? run.steps.map(() => null));
  const z = figure.log ? rows.map((row) => row.map((value) => (value ? Math.log10(value) : null))) : rows;
  const sample = z.flat().filter((_, place, all) => place % Math.ceil(all.length / 20011) === 0);
  const [zmin, zmax] = figure.range ?? [quantile(sample, 0.01), quantile(sample, 0.99)];
  const height = Math.max(380, view.layers.length); // with under a pixel each, some layers would not be drawn
  const stride = Math.ceil((view.layers.length * 19) / height);
  const tickvals = view.layers.map((_, place) => place).filter((place) => place % stride === 0);
  const ending = (name) => literal(name.length > 44 ? `…${name.slice(-43)}` : name);
  const trace = {
    type: "heatmap",
    x: run.steps,
    z,
    ...(zmin < zmax && { zmin, zmax }),
    customdata: rows.map((row) => row.map((value) => value ?? "no value")),
    text: view.layers.map((layer) => Array(run.steps.length).fill(literal(layer.name))),
    hovertemplate: "%{text}<br>step %{x}: %{customdata}<extra></extra>",
    colorscale: "Viridis",
    colorbar: {
      thickness: 14,
      lenmode: "pixels",
      len: 360,
      y: 1,
      yanchor: "top",
      title: { text: figure.log ? "log10" : "" },
    },
  };
  const layout = {
    height: height + 60,
    margin: { r: 10, t: 20, b: 40 },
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
  byId("map").style.height = `${layout.height}px`;
  Plotly.react("map", [trace], layout, CONFIG);
}

function showTable() {
  const rows = [...view.layers];
  const value = (layer) => layer.medians[view.sortBy] ?? -Infinity;
  if (view.sortBy !== null)
    rows.sort((a, b) => (value(a) > value(b) ? 1 : value(a) < value(b) ? -1 : 0) * (view.descending ? -1 : 1));
  document.querySelector("tbody").replaceChildren(...rows.map((layer) => layer.row));
}

function showLayers() {
  const wanted = byId("filter").value.toLowerCase();
  view.layers = (view.among ?? run.layers).filter((layer) => layer.name.toLowerCase().includes(wanted));
  view.layers.sort((a, b) => startsAtZero(a) - startsAtZero(b));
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
    layer.medians = FIGURES.map(({ key, share }) =>
      share ? (layer[key]?.at(-1) ?? null) : quantile(layer[key] ?? [], key === "skipped" ? 1 : 0.5),
    );
    const cells = layer.medians.map((value, at) =>
      FIGURES[at].share && value !== null ? `${+(100 * value).toPrecision(3)}%` : shown(value),
    );
    layer.row = document.createElement("tr");
    for (const text of [layer.name, layer.shape.join(" x "), ...cells]) add(layer.row, "td", text);
    layer.row.onclick = () => showLayer(layer);
  }
}

function showDiagnostics() {
  showOverview();
  buildTable();
  if (FIGURES[0].share && !run.layers.every((layer) => layer.change)) byId("figure").selectedIndex = 1;
  showLayers();
  byId("map").on("plotly_click", (event) => showLayer(view.layers[event.points[0].y]));
  byId("figure").onchange = showMap;
  byId("filter").oninput = showLayers;
  byId("all").onclick = () => {
    view.among = null;
    showLayers();
  };
}

document.title = byId("title").textContent = run.title;
byId("summary").textContent = run.summary;
if (run.losses) showLosses(run.losses);
showFindings();
if (run.layers.length) showDiagnostics();
else byId("layers").hidden = true;
