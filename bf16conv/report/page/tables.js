// The table of tensors, and sorting. Only a page of rows is in the document at a time, which keeps thousands quick.
const PAGE = 200;
const naturally = new Intl.Collator("en", {numeric: true}).compare;

// As wording.aligned_percent does.
function alignedPercent(value) {
  if (value === BROKEN) return "broken";
  if (value >= 1e4) return `${(100 * value).toExponential(1)}%`;
  if (value > 0 && value < 1e-5) return "<0.001%";
  return `${(100 * value).toFixed(3).replace(/\B(?=(\d{3})+\.)/g, ",")}%`;
}

// Calls `sort(header, sign)` at a click. The first click on a column of errors puts the largest on top.
function onSort(table, sort) {
  const headers = [...table.tHead.rows[0].cells];
  for (const header of headers) header.addEventListener("click", () => {
    const ascends = header.ariaSort ? header.ariaSort === "descending" : !header.matches(".figure, .rel_l2, .local_rel_l2, .max_abs");
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = ascends ? "ascending" : "descending";
    sort(header, ascends ? 1 : -1);
  });
}

function makeSortable(table) {
  onSort(table, ({cellIndex}, sign) => {
    const body = table.tBodies[0], value = row => Number(row.cells[cellIndex].dataset.value);
    body.append(...[...body.rows].sort((a, b) => sign * (value(a) - value(b))));
  });
}

class TensorTable {
  constructor(section, rows) {
    const find = selector => section.querySelector(selector);
    Object.assign(this, {section, rows: [...rows], first: 0, size: PAGE, current: null, search: find("input"), body: find("tbody")});
    this.keys = [...section.querySelectorAll("th")].map(header => header.dataset.key);
    this.precisions = new Set(["float32", "bfloat16", "float16", ...rows.map(row => row.precision)]);
    this.search.addEventListener("input", () => this.show(0));
    find(".previous").addEventListener("click", () => this.show(this.first - PAGE));
    find(".next").addEventListener("click", () => this.show(this.first + PAGE));
    find(".all").addEventListener("click", () => this.show(0, this.size === PAGE ? Infinity : PAGE));
    onSort(find("table"), ({dataset: {key}}, sign) => {
      const order = (a, b) => typeof a === "string" ? naturally(a, b) : (a ?? -1) - (b ?? -1);
      this.rows.sort((a, b) => sign * order(a[key], b[key]) || a.number - b.number);
      this.show(0);
    });
    this.show(0);
  }

  // A word that names a precision is looked for in that column alone: most reasons mention float32.
  found() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const has = (row, word) => this.precisions.has(word)
      ? row.precision === word
      : [row.node, row.op, row.tensor, row.precision, row.reason].some(text => text.toLowerCase().includes(word));
    return this.rows.filter(row => words.every(word => has(row, word)));
  }

  show(first, size = this.size) {
    const found = this.found(), shown = found.slice(first, first + size), find = selector => this.section.querySelector(selector);
    Object.assign(this, {first, size});
    this.body.replaceChildren(...shown.map(row => this.line(row)));
    const matching = found.length < this.rows.length ? ` that match “${this.search.value}”, among ${whole(this.rows.length)}` : "";
    const range = shown.length ? `Rows ${whole(first + 1)} to ${whole(first + shown.length)}` : "No rows";
    find(".count").textContent = `${range} of ${whole(found.length)}${matching}`;
    find(".previous").disabled = !first;
    find(".next").disabled = first + size >= found.length;
    find(".all").textContent = size === PAGE ? "Show all" : "Show pages";
    for (const button of this.section.querySelectorAll(".controls button")) button.hidden = found.length <= PAGE;
  }

  line(row) {
    const line = Object.assign(document.createElement("tr"), {tabIndex: -1});
    if (row.number === this.current) line.ariaCurrent = "true";
    for (const key of this.keys) {
      const value = row[key], cell = line.insertCell();
      cell.className = key === "precision" ? value : key;
      cell.textContent = value === null ? "-" : key.endsWith("rel_l2") ? alignedPercent(value) : key === "max_abs" ? value.toExponential(2) : value;
    }
    return line;
  }

  mark(number) {
    const place = () => this.found().findIndex(row => row.number === number);
    if (place() < 0) this.search.value = "";
    this.current = number;
    this.show(this.size === PAGE ? place() - place() % PAGE : 0);
    return this.body.querySelector("[aria-current]");
  }

  setPrinting(isPrinting) {
    if (isPrinting === Boolean(this.onScreen)) return;
    const restored = this.onScreen;
    this.onScreen = isPrinting && [this.first, this.size];
    this.show(...(restored || [0, Infinity]));
  }
}
