"use strict";
// Small parts that the list, an episode and a comparison have in common.

/** More marks than this in one text would only slow the page. */
const MOST_MARKS = 100;
const EXCERPT_LETTERS = 200;

/** Text to look for, whatever its case. Empty text is found nowhere. */
class Needle {
  constructor(text) {
    this.text = text;
    this.pattern = text && new RegExp(text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");
  }

  isIn(texts) {
    return this.text !== "" && texts.some((text) => text.search(this.pattern) >= 0);
  }

  /** The text as children for `h`, with its hits marked. */
  mark(text) {
    if (!this.text) return text;
    const pieces = [];
    let passed = 0;
    for (const hit of text.matchAll(this.pattern)) {
      pieces.push(text.slice(passed, hit.index), h("mark", hit[0]));
      passed = hit.index + hit[0].length;
      if (pieces.length >= 2 * MOST_MARKS) break;
    }
    return [...pieces, text.slice(passed)];
  }
}

function statusBadge({ status, retried }) {
  if (retried) return h("span.badge.truncated", "retried");
  return h(["ok", "truncated", "failed"].includes(status) ? `span.badge.${status}` : "span.badge", status);
}

/** The fields of the address that name an episode, or a failed attempt at one. */
function fieldsOfEpisode({ id, attempt, retried }) {
  return { episode: id, attempt: retried ? attempt : null, turn: null };
}

function placeInGroup({ id }) {
  return Number(id.slice(id.lastIndexOf(".") + 1));
}

/** What became of an episode, in words. */
function useOf({ split, step, trained, retried, status }, group, run) {
  if (retried) return "This attempt failed, so it does not count";
  if (split === "eval") return step === null ? "Held out" : `Evaluates step ${number(step)}`;
  if (trained) return `Trained in step ${number(step)}`;
  if (step !== null && group.some((row) => row.trained))
    return `Its group was trained in step ${number(step)}, without it`;
  if (step !== null) return `Left out of step ${number(step)}, as was all of its group`;
  return run.state === "finished" || status === "filtered" || status === "cancelled"
    ? "Not trained on"
    : "Not trained on so far";
}

/** What it is, what became of it, and its score with the parts. */
function episodeTitle(episode, use, needle) {
  const tokens = sum(episode.turns.map((turn) => turn.tokens));
  const size = !episode.stripped && `${counted(episode.turns.length, "turn")} · ${counted(tokens, "token")}`;
  const timeline = {
    key: "time",
    href: address.linkTo("timeline", fieldsOfEpisode(episode)),
    title: "See it on the timeline",
  };
  const time = episode.seconds !== null && h("a", timeline, duration(episode.seconds));
  const facts = [needle.mark(episode.task), use, size, time].filter(Boolean).map((fact) => h("span", fact));
  const ofTurns = episode.turns.map((turn) => turn.reward).filter((reward) => reward !== null);
  const parts = [...Object.entries(episode.rewards), ...(ofTurns.length ? [["turn rewards", sum(ofTurns)]] : [])];
  const figure = (kind, name, value) => h(kind, h("span.muted", name), h("b", number(value)));
  const total = episode.status === "failed" && episode.reward !== null ? "Counts as" : "Reward";
  return [
    h("div.grow", h("div.bar", h("h2", needle.mark(episode.id)), statusBadge(episode)), h("div.episode-facts", facts)),
    h(
      "div.reward-parts",
      parts.map(([name, value]) => figure("div.reward-part", needle.mark(name), value)),
    ),
    figure("div.reward-part.total", total, episode.reward),
  ];
}

function excerpt(text) {
  const start = text.trimStart();
  return start.slice(0, EXCERPT_LETTERS).replace(/\s+/g, " ") + (start.length > EXCERPT_LETTERS ? "…" : "");
}

function countLines(text) {
  let lines = text.endsWith("\n") ? 0 : 1;
  for (let at = text.indexOf("\n"); at >= 0; at = text.indexOf("\n", at + 1)) lines++;
  return lines;
}

function sizeOfText(text) {
  const lines = countLines(text);
  return lines > 1 ? counted(lines, "line") : counted(text.length, "character");
}

/** A program says what it does in its first line, and how that went in its last. */
function firstAndLastLine(text) {
  const trimmed = text.trim();
  const [firstEnd, lastStart] = [trimmed.indexOf("\n"), trimmed.lastIndexOf("\n")];
  if (firstEnd < 0) return excerpt(trimmed);
  return `${excerpt(trimmed.slice(0, Math.min(firstEnd, 60)))} … ${excerpt(trimmed.slice(lastStart))}`;
}

function callInShort(call) {
  return call.arguments.map(([, value]) => excerpt(value)).join(", ");
}

function messageInShort({ parts, calls, reasoning }) {
  const said = parts.map((part) => (typeof part === "string" ? excerpt(part) : "[image]"));
  return [...calls.map((call) => `${call.name}(${callInShort(call)})`), ...said].join(" ") || excerpt(reasoning);
}

/** A click shows it over the whole page. */
function thumbnail(run, { digest, width, height }) {
  const src = imageAddress(run, digest);
  const alt = width ? `Image, ${number(width)} × ${number(height)}` : "Image";
  const absent = () => h("div.muted", `${alt}: ${EXPORTED ? "not in this file" : "it cannot be read"}`);
  if (!src) return absent();
  const enlarge = () => {
    const dialog = h(
      "dialog.enlarged",
      { onclick: () => dialog.close(), onclose: () => dialog.remove() },
      h("img", { src, alt }),
    );
    document.body.append(dialog);
    dialog.showModal();
  };
  const image = h("img", { loading: "lazy", src, alt, onerror: () => button.replaceWith(absent()) });
  // With its size known, nothing moves when it has loaded.
  if (width && height) Object.assign(image, { width, height });
  const button = h("button.thumbnail", { title: alt, onclick: enlarge }, image);
  return button;
}

/** As `refill`, for a part with controls. If it has changed, the control with the same `key` keeps the focus. */
function redraw(element, ...children) {
  const focused = element.contains(document.activeElement) ? document.activeElement.key : null;
  refill(element, children);
  if (!focused) return;
  [...element.querySelectorAll("a, button")].find((control) => control.key === focused)?.focus({ preventScroll: true });
}

/** Buttons of which one is pressed. `options` are pairs of a value and a label. */
function choiceOf(options, chosen, choose) {
  const button = ([value, label]) =>
    h("button", { key: label, ariaPressed: `${value === chosen}`, onclick: () => choose(value) }, label);
  return h("span.choice", options.map(button));
}

/** The first of `children` that reaches below the top of `scroller`. They are in order, so few are measured. */
function firstInSight(scroller, children, margin = 0) {
  const top = scroller.getBoundingClientRect().top + margin;
  let [low, high] = [0, children.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (children[middle].getBoundingClientRect().bottom > top) high = middle;
    else low = middle + 1;
  }
  return low;
}
