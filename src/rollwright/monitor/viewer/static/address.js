"use strict";
// What the page shows is in its address, as in #episodes?run=a&task=maths&episode=g7.2. A control only changes the
// address, and a tab's `refresh` reads it. So reload, back, forward and a copied link need nothing more.

/** These go along from tab to tab. Every other field belongs to its tab. */
const SHARED_FIELDS = ["run", "hide", "theme"];
const MAX_RANGE = 1e10;

class Address {
  /** Called after each change. */
  onchange = () => {};
  /** The fields that each tab had when it was last shown. */
  visited = new Map();

  constructor() {
    this.read();
    addEventListener("hashchange", () => this.changed());
  }

  read() {
    const [tab, ...query] = location.hash.slice(1).split("?");
    this.tab = tab || "overview";
    this.fields = Object.fromEntries(new URLSearchParams(query.join("?")));
    this.visited.set(this.tab, this.fields);
  }

  changed() {
    this.read();
    this.onchange();
  }

  /** Always text, which is empty if the field is absent. */
  get(name) {
    return Object.hasOwn(this.fields, name) ? this.fields[name] : "";
  }

  /** Null if the field is absent, or is no number. */
  getNumber(name) {
    const value = this.get(name).trim() ? Number(this.get(name)) : NaN;
    return Number.isFinite(value) ? value : null;
  }

  /** The fields `from` and `to` of a zoomed view. Null unless they make a range. */
  getRange() {
    const [from, to] = [this.getNumber("from"), this.getNumber("to")];
    return from !== null && to !== null && -MAX_RANGE < from && from < to && to < MAX_RANGE ? [from, to] : null;
  }

  /** The `href` of this view with `changes`. Null or empty text removes a field. */
  link(changes) {
    return this.linkTo(this.tab, { ...this.fields, ...changes });
  }

  /** The `href` of a tab with only these fields and the shared ones. */
  linkTo(tab, fields = {}) {
    const shared = Object.fromEntries(SHARED_FIELDS.map((name) => [name, this.get(name)]));
    const given = Object.entries({ ...shared, ...fields }).filter(([, value]) => value != null && value !== "");
    return given.length ? `#${tab}?${new URLSearchParams(given)}` : `#${tab}`;
  }

  /** The `href` of a tab as it was left. What was chosen in another run means nothing in this one. */
  linkBackTo(tab) {
    const left = this.visited.get(tab) ?? {};
    const own = Object.entries(left).filter(([name]) => !SHARED_FIELDS.includes(name));
    return this.linkTo(tab, (left.run ?? "") === this.get("run") ? Object.fromEntries(own) : {});
  }

  /** Shows the view with `changes`. Back undoes it. */
  go(changes) {
    this.open(this.link(changes));
  }

  open(link) {
    if (link !== location.hash) history.pushState(null, "", link);
    this.changed();
  }

  /** As `go`, in place of the current entry of the history: for typing and dragging. */
  amend(changes) {
    this.remember(changes);
    this.onchange();
  }

  /** As `amend`, for what the page shows already, so nothing is drawn again. */
  remember(changes) {
    history.replaceState(null, "", this.link(changes));
    this.read();
  }
}

const address = new Address();
