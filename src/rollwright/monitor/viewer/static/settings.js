"use strict";
// The settings, data, code and hardware of each run, side by side and over its resumes.
// Its address has `settings` (a filter).

/** Pairs of a dotted name and a value as text. */
function flattened(value, path = []) {
  const isTable = value?.constructor === Object || (Array.isArray(value) && value.some((item) => item?.constructor === Object));
  if (!isTable || !Object.keys(value).length) {
    return path.length ? [[path.join("."), typeof value === "string" ? value : JSON.stringify(value ?? null)]] : [];
  }
  const names = Object.entries(value).map(([key, item]) => (Array.isArray(value) ? (item?.name ?? key) : key));
  const unique = new Set(names).size === names.length;
  return Object.entries(value).flatMap(([key, item], place) => flattened(item, [...path, unique ? names[place] : key]));
}

/** For each name, the values that it has had. `stages` are pairs of a table and the words for when it began. */
function historyOf(stages) {
  const tables = stages.map(([table]) => new Map(flattened(table)));
  const names = new Set(tables.flatMap((table) => [...table.keys()]));
  const valuesOf = (name) => {
    const all = tables.map((table, place) => ({ value: table.get(name) ?? ABSENT, when: stages[place][1] }));
    return all.filter(({ value }, place) => value !== all[place - 1]?.value);
  };
  return new Map([...names].map((name) => [name, valuesOf(name)]));
}

function overStarts(details, part) {
  const when = ({ step }, place) => (place === 0 ? "at the start" : step ? `after step ${number(step)}` : "before step 1");
  return historyOf(details.starts.map((start, place) => [start[part], when(start, place)]));
}

function overEnvironments({ environments, version }) {
  const stages = environments.map((environment, place) => [{ packages: { rollwright: version }, ...environment }, place ? "at a resume" : "at the start"]);
  return historyOf(stages);
}

/** `history` takes a run's details. */
const SETTINGS_TABLES = [
  { title: "Settings", history: (details) => overStarts(details, "settings") },
  {
    title: "Model, data and code",
    note: "Digests of what the names and paths stood for",
    history: (details) => overStarts(details, "contents"),
    digests: true,
  },
  { title: "Hardware and packages", history: overEnvironments },
];

class SettingsTab {
  filter = h("input", { type: "search", placeholder: "Filter settings", ariaLabel: "Filter settings" });
  differences = h("div", { id: "differences" });
  tables = h("div.settings");

  constructor(runs) {
    this.runs = runs;
    this.filter.oninput = () => address.amend({ settings: this.filter.value });
    this.element = h("section.settings-tab", h("div.bar", this.filter), this.differences, this.tables);
  }

  async refresh() {
    if (this.filter.value !== address.get("settings")) this.filter.value = address.get("settings");
    const shown = this.runs.filter((run) => run.shown);
    const details = await Promise.all(shown.map((run) => ask(run, "details")));
    const tables = SETTINGS_TABLES.map((table) => ({ ...table, rows: this.rows(details.map(table.history), table.digests) }));
    const isMarked = ({ differs, changed }) => differs || changed;
    const title = `What ${shown.length > 1 ? "differs between the runs, or " : ""}changed at a resume or a fork`;
    const marked = this.card({ title, rows: tables.flatMap(({ rows }) => rows.filter(isMarked)) }, shown);
    const others = tables.map((table) => this.card({ ...table, rows: table.rows.filter((row) => !isMarked(row)) }, shown));
    this.differences.hidden = !marked;
    this.tables.classList.toggle("single", shown.length === 1);
    refill(this.differences, marked);
    refill(this.tables, others, !marked && !others.some(Boolean) && h("div.empty", "No row matches."));
  }

  /** A digest that one run did not record is no sign that the runs differ. */
  rows(columns, areDigests) {
    const names = [...new Set(columns.flatMap((column) => [...column.keys()]))];
    const rows = names.map((name) => {
      const cells = columns.map((column) => column.get(name) ?? [{ value: ABSENT }]);
      const known = cells.filter((cell) => !areDigests || cell[0].value !== ABSENT);
      const differs = new Set(known.map((cell) => JSON.stringify([cell[0].value, cell.slice(1)]))).size > 1;
      return { name, cells, differs, changed: cells.some((cell) => cell.length > 1) };
    });
    const isUnset = ({ cells }) => cells.flat().every(({ value }) => value === "none" || value === ABSENT);
    return rows.filter((row) => !(areDigests && isUnset(row)));
  }

  card({ title, note, rows }, runs) {
    const wanted = this.filter.value.toLowerCase();
    const kept = rows.filter(({ name }) => name.toLowerCase().includes(wanted));
    const value = ({ value: text, when }, _, all) =>
      h(text === "null" ? "div.unset" : "div", text, all.length > 1 && h("span.muted", ` ${when}`));
    const cell = (values) => h("td", values.map(value));
    const row = ({ name, cells, differs, changed }) =>
      h(`tr${differs ? ".differs" : ""}${changed ? ".changed" : ""}`,
        h("th", name, differs && h("span.badge.warning", "differs"), changed && h("span.badge.info", "changed")), cells.map(cell));
    const head = runs.length > 1 && h("thead", h("tr", h("th"), runs.map((run) => h("th", dot(run.colour), run.name))));
    return kept.length > 0 && h("div.card", h("div.bar", h("h2", title), h("span.muted", note)), h("table", head, h("tbody", kept.map(row))));
  }
}
