// The table of tensors, and sorting. Only a page of rows is in the document at a time, which keeps thousands quick.
const PAGE = 200;
const FIGURES = ".figure, .rel_l2, .local_rel_l2, .max_abs, .original, .converted";
const naturally = new Intl.Collator("en", {numeric: true}).compare;

// As wording.aligned_percent does.
function alignedPercent(value) {
  if (value === BROKEN) return "broken";
  if (value >= 1e4) return `${(100 * value).toExponential(1)}%`;
  if (value > 0 && value < 1e-5) return "<0.001%";
  return `${(100 * value).toFixed(3).replace(/\B(?=(\d{3})+\.)/g, ",")}%`;
}

function goTo(target, block) {
  target.scrollIntoView({block, inline: "start"});
  target.focus({preventScroll: true});
}

// Calls `sort(header, sign)` at a click. The first click on a column of figures puts the largest on top.
function onSort(table, sort) {
  for (const header of table.tHead.rows[0].cells) header.addEventListener("click", () => {
    const ascends = header.ariaSort ? header.ariaSort === "descending" : !header.matches(FIGURES);
    sort(header, ascends ? 1 : -1);
  });
}

function showOrder(header, sign) {
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
}

function makeSortable(table) {
  onSort(table, (header, sign) => {
    const body = table.tBodies[0], value = row => Number(row.cells[header.cellIndex].dataset.value);
    body.append(...[...body.rows].sort((a, b) => sign * (value(a) - value(b))));
    showOrder(header, sign);
  });
}

function addSmall(cell, text) {
  cell.appendChild(document.createElement("small")).textContent = text;
}

// All that it shows follows from `view`, which is plain data, so that the history can hold it.
class TensorTable {
  constructor(section, rows) {
    const find = selector => section.querySelector(selector);
    Object.assign(this, {section, rows, search: find("input"), body: find("tbody"), isPrinting: false, onChange: () => {}});
    this.headers = [...section.querySelectorAll("th")];
    this.precisions = new Set(["float32", "bfloat16", "float16", ...rows.map(row => row.precision)]);
    this.ops = new Set(rows.map(row => row.op.toLowerCase()));
    this.search.addEventListener("input", () => this.change({query: this.search.value, first: 0}));
    this.onClick(".previous", () => ({first: this.view.first - PAGE}));
    this.onClick(".next", () => ({first: this.view.first + PAGE}));
    this.onClick(".all", () => ({first: 0, showsAll: !this.view.showsAll}));
    onSort(find("table"), ({dataset: {key}}, sign) => {
      this.change({key, sign, first: 0});
      this.showStart();
    });
    this.show({query: "", key: "number", sign: 1, first: 0, showsAll: false, current: null});
  }

  onClick(selector, changes) {
    for (const button of this.section.querySelectorAll(selector)) button.addEventListener("click", () => {
      const readsOn = selector === ".all" && !this.view.showsAll && !this.view.first;
      this.change(changes());
      if (!readsOn) this.showStart();
    });
  }

  // The headings and the buttons at the end can be used from far down, where other rows are now.
  showStart() {
    if (this.search.getBoundingClientRect().top < 0) goTo(this.section, "start");
  }

  change(changes) {
    this.show({...this.view, ...changes});
    this.onChange();
  }

  // A type, an op or a number is not looked for in the reasons, nearly all of which mention one, nor inside a longer word.
  has(row, word) {
    const [node, tensor, op] = [row.node, row.tensor, row.op].map(text => text.toLowerCase());
    if (word === node || word === tensor) return true;
    if (this.precisions.has(word)) return row.precision === word;
    if (this.ops.has(word)) return op === word || node.split(/[^a-z]+/).includes(word);
    if (/^#[\d,]+$/.test(word)) return row.number === rowNumber(word);
    if (/^\d+$/.test(word)) return `${node} ${tensor}`.split(/\D+/).includes(word);
    return [node, tensor, op, row.precision].some(text => text.includes(word)) || termsOf(row.reason).includes(word);
  }

  found({query, key, sign}) {
    const terms = termsOf(query), phrase = terms.join(" "), number = rowNumber(phrase);
    const hasPhrase = row => terms.length > 1 && ` ${termsOf(row.reason).join(" ")}`.includes(` ${phrase}`);
    const matches = row => terms.every(term => this.has(row, term)) || hasPhrase(row);
    const value = row => row[key]?.peak ?? row[key] ?? -1;
    const order = (a, b) => typeof a === "string" ? naturally(a, b) : a - b;
    const found = this.rows.filter(row => row.number !== number && matches(row));
    found.sort((a, b) => sign * order(value(a), value(b)) || a.number - b.number);
    return [...this.rows.filter(row => row.number === number), ...found];
  }

  show(view) {
    const {query, key, sign, showsAll} = this.view = view, found = this.found(view), words = termsOf(query);
    const first = this.isPrinting ? 0 : view.first, shown = showsAll || this.isPrinting ? found : found.slice(first, first + PAGE);
    const rest = found.length - first - shown.length, each = selector => this.section.querySelectorAll(selector);
    if (this.search.value !== query) this.search.value = query;
    showOrder(this.headers.find(header => header.dataset.key === key) ?? this.headers[0], sign);
    this.body.replaceChildren(...shown.map(row => this.line(row, words)));
    const matching = found.length < this.rows.length ? ` that match “${query}”, among ${whole(this.rows.length)}` : "";
    const range = shown.length ? `Rows ${whole(first + 1)} to ${whole(first + shown.length)}` : "No rows";
    each(".count")[0].textContent = `${range} of ${whole(found.length)}${matching}`;
    each(".rest")[0].textContent = rest > 0 ? `${whole(rest)} more ${rest === 1 ? "row follows" : "rows follow"}.` : "";
    for (const button of each(".previous")) button.disabled = !first;
    for (const button of each(".next")) button.disabled = rest <= 0;
    for (const button of each(".all")) button.textContent = showsAll ? "Show pages" : "Show all";
    for (const button of each(".controls button")) button.hidden = found.length <= PAGE;
  }

  line(row, words) {
    const line = Object.assign(document.createElement("tr"), {tabIndex: -1});
    if (row.number === this.view.current) line.ariaCurrent = "true";
    for (const {dataset: {key}, textContent: title} of this.headers) {
      const value = row[key], cell = line.insertCell();
      cell.className = key === "precision" ? `${key} ${value}` : key;
      cell.dataset.title = title;
      cell.textContent = value === null ? "-" : key.endsWith("rel_l2") ? alignedPercent(value) : key === "max_abs" ? value.toExponential(2) : value.range ?? value;
      if (value?.more) addSmall(cell, value.more);
      if (key === "node" && namesTensor(row, words)) addSmall(cell, `tensor ${row.tensor}`);
    }
    return line;
  }

  searchFor(query) {
    this.change({query, first: 0});
    return this.section;
  }

  mark(number) {
    const place = query => this.found({...this.view, query}).findIndex(row => row.number === number);
    const query = place(this.view.query) < 0 ? "" : this.view.query;
    this.change({query, current: number, first: this.view.showsAll ? 0 : PAGE * Math.floor(place(query) / PAGE)});
    return this.body.querySelector("[aria-current]");
  }

  setPrinting(isPrinting) {
    if (isPrinting === this.isPrinting) return;
    this.isPrinting = isPrinting;
    this.show(this.view);
  }
}

// The words of a text, less what the page prints around a name: quotes, brackets, a figure, a flag or a count.
function termsOf(text) {
  const bare = text.toLowerCase().replace(/(?<!\S)(<?[\d.,]+% from|<?[\d.,]+%|alone$|--keep-fp32|[\d,]+ nodes?:)(?!\S)/g, "");
  return bare.split(/\s+/).map(word => word.replace(/^['"`‘“(]*(id:)?|['"`’”),.:;]+$/g, "")).filter(Boolean);
}

function rowNumber(text) {
  return Number(/^#?(\d+)$/.exec(text.replaceAll(",", ""))?.[1]);
}

// Where the node's name does not tell its rows apart, or does not show why the row was found.
function namesTensor({node, tensor, has_siblings}, words) {
  return has_siblings || words.some(word => tensor.toLowerCase().includes(word) && !node.toLowerCase().includes(word));
}
