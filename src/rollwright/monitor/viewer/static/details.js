"use strict";
// The settings, hardware and packages of each run, side by side.

/** Pairs of a dotted name and a value. */
function flattened(value, path = []) {
  const nested = value && typeof value === "object" && (!Array.isArray(value) || value.some((item) => item?.constructor === Object));
  if (!nested || !Object.keys(value).length) {
    return path.length ? [[path.join("."), typeof value === "string" ? value : JSON.stringify(value)]] : [];
  }
  return Object.entries(value).flatMap(([key, item]) => flattened(item, [...path, Array.isArray(value) ? item?.name ?? key : key]));
}

class Details {
  element = h("section");

  constructor(runs) {
    this.runs = runs;
  }

  async refresh() {
    const shown = this.runs.filter((run) => run.shown);
    const manifests = await Promise.all(shown.map((run) => ask(run, "manifest")));
    const content = JSON.stringify([shown.map((run) => run.name), manifests]);
    if (content === this.content) return; // Drawing again would drop the reader's selection.
    this.content = content;
    const table = (title, part) => {
      const columns = manifests.map((manifest) => new Map(flattened(part(manifest))));
      const row = (key) => {
        const values = columns.map((column) => column.get(key) ?? "–");
        return h(new Set(values).size > 1 ? "tr.differs" : "tr", h("th", key), values.map((value) => h("td", value)));
      };
      const head = shown.length > 1 && h("thead", h("tr", h("th"), shown.map((run) => h("th", dot(run.colour), run.name))));
      const keys = [...new Set(columns.flatMap((column) => [...column.keys()]))];
      return h("div.card", h("h2", title), h("table", head, h("tbody", keys.map(row))));
    };
    const environment = (manifest) => ({ rollwright: manifest.version, ...manifest.environment });
    fill(this.element, h("div.cards.wide", table("Settings", (manifest) => manifest.settings), table("Hardware and packages", environment)));
  }
}
