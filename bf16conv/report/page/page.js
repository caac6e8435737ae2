// Wires the page together: charts to tables, the copy button, and printing.
const CHARTS = {histogram: histogramChart, steps: stepsChart, plans: plansChart};
const tensorTables = [];

function goTo(target) {
  target.scrollIntoView({block: "center", inline: "start"});
  target.focus({preventScroll: true});
}

function linkNetwork(host, figure) {
  const article = host.closest("article"), table = new TensorTable(article.querySelector(".tensors"), figure.rows);
  const plot = networkChart(host, figure, number => goTo(table.mark(number)));
  tensorTables.push(table);
  for (const button of article.querySelectorAll(".ways button")) button.addEventListener("click", () => {
    const number = Number(button.dataset.toRow ?? button.dataset.toChart), row = table.mark(number);
    plot.point(plot.points.findIndex(point => point.x === number));
    goTo(button.dataset.toRow ? row : host);
  });
}

for (const host of document.querySelectorAll(".chart")) {
  (CHARTS[host.dataset.chart] ?? linkNetwork)(host, JSON.parse(host.dataset.figure));
}
document.querySelectorAll(".sortable").forEach(makeSortable);

document.getElementById("copy")?.addEventListener("click", async ({currentTarget: button}) => {
  try {
    await navigator.clipboard.writeText(JSON.parse(button.dataset.text));
    button.textContent = "Copied";
  } catch {  // a notebook's frame has no clipboard
    getSelection().selectAllChildren(document.getElementById("command"));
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
