"use strict";
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const COLOURS = ["#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#56b4e9", "#6f4ab8", "#7a7a2e"];
  // Identical runs lie on one line, where only a dash lets the lower one show.
  const DASHES = ["solid", "dash", "dot"];
  const AXES = { step: "step", samples: "samples", seconds: "time (s)" };
  const colour = (index) => COLOURS[index % COLOURS.length];
  const isReplicaLoss = (key) => /^replica\/\d+\/loss$/.test(key);
  // Plotly reads tags and entities in every label.
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  function add(parent, tag, text = "", className = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
  }

  function showVerdict() {
    const header = byId("verdict");
    const colon = data.headline.indexOf(": ");
    const rest = data.headline.slice(colon + 2);
    header.className = data.verdict;
    header.querySelector("h1").textContent = data.headline.slice(0, colon);
    header.querySelector("p").textContent = rest[0].toUpperCase() + rest.slice(1);
    for (const [depth, line] of data.findings) add(byId("findings"), "li", line, depth ? "detail" : "");
    for (const [title, [head, ...rows]] of data.tables) {
      const section = add(byId("tables"), "section");
      add(section, "h2", title);
      const table = add(add(section, "div", "", "scroll"), "table");
      const line = table.createTHead().insertRow();
      for (const text of head) add(line, "th", text);
      const body = table.createTBody();
      for (const row of rows) {
        const line = body.insertRow();
        for (const text of row) add(line, "td", text);
      }
    }
  }

  function showRuns() {
    const head = byId("runs").createTHead().insertRow();
    const body = byId("runs").createTBody();
    const kinds = data.header.map((_, at) => (data.runs.some((run) => typeof run.values[at] === "number") ? "number" : ""));
    const rows = data.runs.map((run, index) => {
      const line = body.insertRow();
      run.cells.forEach((text, column) => add(line, "td", text, kinds[column]));
      const swatch = add(line.firstChild, "span", "", "swatch");
      swatch.style.background = colour(index);
      line.firstChild.prepend(swatch);
      return { line, values: run.values };
    });
    data.header.forEach((text, column) => {
      const heading = add(head, "th", "", kinds[column]);
      add(heading, "button", text.replace(/^(val|test|rows)([/ ])(?=..)/, "$1$2\n"));
      heading.addEventListener("click", () => {
        const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
        for (const other of head.children) other.removeAttribute("aria-sort");
        heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
        rows.sort(({ values: { [column]: a } }, { values: { [column]: b } }) => {
          if (a === null || b === null) return (a === null) - (b === null);
          return sign * (kinds[column] ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
        });
        body.append(...rows.map((row) => row.line));
      });
    });
  }

  function trace(run, key, name, line) {
    const xs = run.log[byId("axis").value] ?? [];
    const ys = run.log[key] ?? [];
    const kept = [...ys.keys()].filter((at) => ys[at] !== null && xs[at] != null);
    return {
      name: plain(name),
      x: kept.map((at) => xs[at]),
      y: kept.map((at) => ys[at]),
      mode: kept.length < 12 ? "lines+markers" : "lines",
      line,
    };
  }

  function plot(id, traces, label) {
    const drawn = traces.filter((one) => one.x.length);
    const axis = (text) => ({ title: { text: plain(text), standoff: 8 }, gridcolor: "#e9edf1", zeroline: false, automargin: true });
    const layout = {
      font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
      margin: { l: 50, r: 8, t: 24, b: 40 },
      xaxis: axis(AXES[byId("axis").value]),
      yaxis: { ...axis(label), type: byId("log").checked ? "log" : "linear" },
      showlegend: true,
      hoverlabel: { namelength: -1 },
      annotations: drawn.length ? [] : [{ text: "Nothing was logged.", showarrow: false, xref: "paper", yref: "paper" }],
    };
    const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
    Plotly.react(id, drawn, layout, { responsive: true, displaylogo: false, modeBarButtons });
  }

  function draw() {
    const key = byId("metric").value;
    const curves = data.runs.map((run) => String(run.log[key]));
    const style = (index) => {
      const below = curves.slice(0, index).filter((curve) => curve === curves[index]).length;
      return { color: colour(index), dash: DASHES[Math.min(below, DASHES.length - 1)], width: 2.5 };
    };
    plot("curves", data.runs.map((run, index) => trace(run, key, run.name, style(index))), key);
    const run = data.runs[byId("run").value];
    const replicas = Object.keys(run.log)
      .filter(isReplicaLoss)
      .map((key, index) => trace(run, key, `replica ${key.split("/")[1]}`, { color: colour(index), width: 1.2 }));
    plot("replicas", [...replicas, trace(run, "train/loss", "whole batch", { color: "#1c2430", width: 2 })], "loss");
  }

  function showCurves() {
    const logged = new Set(data.runs.flatMap((run) => Object.keys(run.log)));
    for (const key of new Set(["train/loss", ...logged])) {
      if (!Object.hasOwn(AXES, key) && !key.startsWith("replica/")) byId("metric").add(new Option(key, key));
    }
    for (const [key, label] of Object.entries(AXES)) {
      byId("axis").add(Object.assign(new Option(label, key), { disabled: key !== "step" && !logged.has(key) }));
    }
    data.runs.forEach((run, index) => byId("run").add(new Option(run.name, index)));
    const replicas = data.runs.map((run) => Object.keys(run.log).filter(isReplicaLoss).length);
    byId("run").value = replicas.indexOf(Math.max(...replicas));
    for (const id of ["metric", "axis", "log", "run"]) byId(id).addEventListener("change", draw);
    draw();
  }

  showVerdict();
  showRuns();
  showCurves();
})();
