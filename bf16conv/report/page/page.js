// Wires the page together: charts to tables, links, the copy button, and printing.
const CHARTS = {histogram: histogramChart, steps: stepsChart, plans: plansChart};
const tensorTables = [];

function linkNetwork(host, figure) {
  const article = host.closest("article"), table = new TensorTable(article.querySelector(".tensors"), figure.rows);
  const plot = networkChart(host, figure, number => trail.go(host, () => table.mark(number)));
  tensorTables.push(table);
  for (const button of article.querySelectorAll(".ways button")) button.addEventListener("click", () => {
    const number = Number(button.dataset.toRow ?? button.dataset.toChart);
    plot.point(plot.indexOf(number));
    trail.go(button, () => button.dataset.toRow ? table.mark(number) : host);
  });
  for (const button of article.querySelectorAll("[data-search]")) button.addEventListener("click", () => {
    trail.go(button, () => table.searchFor(button.textContent), "start");
  });
}

for (const host of document.querySelectorAll(".chart")) {
  (CHARTS[host.dataset.chart] ?? linkNetwork)(host, JSON.parse(host.dataset.figure));
}
document.querySelectorAll(".sortable").forEach(makeSortable);
const trail = new Trail(tensorTables);

for (const link of document.querySelectorAll("a[href^='#']")) link.addEventListener("click", event => {
  event.preventDefault();
  trail.go(link, () => document.querySelector(link.getAttribute("href")), "start");
});

for (const button of document.querySelectorAll(".command button")) button.addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText(JSON.parse(button.dataset.text));
    button.textContent = "Copied";
  } catch {  // a notebook's frame has no clipboard
    getSelection().selectAllChildren(button.parentNode.querySelector("code"));
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
});

function setPrinting(isPrinting) {
  for (const table of tensorTables) table.setPrinting(isPrinting);
  if (isPrinting) for (const details of document.querySelectorAll("details")) details.open = true;
}
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", ({matches}) => setPrinting(matches));
