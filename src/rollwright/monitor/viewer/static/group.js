"use strict";
// The episodes of one group, side by side, with their tokens coloured.

const tint = (variable, strength) => `color-mix(in srgb, var(--${variable}) ${Math.round(55 * strength)}%, transparent)`;

/** Each takes the group's turns, and gives a token's colour and the two ends of the scale. */
const COLOURINGS = {
  "Log-probability": () => ({
    colour: (turn, at) => tint("reward", Math.min(Math.sqrt(Math.max(-(turn.logprobs[at] ?? -Infinity), 0) / 4), 1)),
    scale: ["0", [tint("reward", 0), tint("reward", 1)], "−4"],
  }),
  Version(turns) {
    const versions = [...new Set(turns.flatMap((turn) => turn.versions))].sort((a, b) => a - b);
    const colours = versions.map((_, place) => tint(`run${place % 8}`, 0.6));
    return {
      colour: (turn, at) => colours[versions.indexOf(turn.versions[at])],
      scale: [number(versions[0]), colours, number(versions.at(-1))],
    };
  },
  Advantage(turns) {
    const most = turns.reduce((largest, turn) => Math.max(largest, Math.abs(turn.advantage ?? 0)), 0);
    return {
      colour: ({ advantage }) => tint(advantage < 0 ? "bad" : "good", (0.8 * Math.abs(advantage ?? 0)) / (most || 1)),
      scale: [number(-most || 0), [tint("bad", 0.8), tint("bad", 0), tint("good", 0.8)], number(most)],
    };
  },
};

/** A click shows it over the whole page. */
function thumbnail(run, image) {
  const src = imageAddress(run, digestOf(image));
  const alt = image.width ? `Image, ${number(image.width)} × ${number(image.height)}` : "Image";
  const absent = () => h("div.muted", `${alt}: ${EXPORTED ? "not in this file" : "it cannot be read"}`);
  if (!src) return absent();
  const enlarge = () => {
    const dialog = h("dialog", { onclick: () => dialog.close(), onclose: () => dialog.remove() }, h("img", { src, alt }));
    document.body.append(dialog);
    dialog.showModal();
  };
  const button = h("button.thumbnail", { title: alt, onclick: enlarge },
    h("img", { loading: "lazy", src, alt, onerror: () => button.replaceWith(absent()) }));
  return button;
}

function imagesIn(value) {
  if (!value || typeof value !== "object") return [];
  return digestOf(value) ? [value] : Object.values(value).flatMap(imagesIn);
}

function callsAsText(calls) {
  const written = (call) => (call?.function ? `${asText(call.function.name)}(${asText(call.function.arguments)})` : asText(call));
  return [calls ?? []].flat().map(written).join("\n");
}

function messageBox(run, { role, content, tool_calls: calls }) {
  const shown = (part) => (digestOf(part) ? thumbnail(run, part) : h("pre", asText(part.type === "text" ? part.text : part)));
  return h("div.message", h("div.role", asText(role)), [content, callsAsText(calls)].flat().filter(Boolean).map(shown));
}

function folded(title, ...children) {
  return h("details", h("summary", title), children);
}

function notes(title, value, thumbnails) {
  return Object.keys(value ?? {}).length > 0 && folded(title, h("div.message", thumbnails, h("pre", asText(value))));
}

class GroupView {
  element = h("div.card.group", h("div.empty", "Choose an episode to see it beside the others of its group."));
  colouring = "Log-probability";

  message = (message) => messageBox(this.run, message);

  show(run, episodes, chosen) {
    this.run = run;
    if (!episodes.length) return fill(this.element, h("div.empty", `This ${EXPORTED ? "file" : "run"} does not hold ${chosen}.`));
    episodes.sort((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));
    this.turns = episodes.flatMap((episode) => episode.turns);
    this.tokens = [];
    const shared = this.sharedPrompt(episodes);
    const { group, task, step, split, example } = episodes.find((episode) => episode.id === chosen) ?? episodes[0];
    const use = step === null ? "not trained on" : `${split === "eval" ? "evaluates" : "trained in"} step ${step}`;
    const columns = episodes.map((episode) => this.column(episode, shared.length, episode.id === chosen));
    this.controls = h("div.bar");
    fill(
      this.element,
      h("div.bar", h("h2", `Group ${group}`), h("span.muted.grow", `${task} · ${use}`), this.controls),
      this.turns.some((turn) => !turn.tokens) &&
        h("div.muted", "The tokenizer was not found, so replies are plain text. Copy the model's tokenizer.json into the run folder to see tokens."),
      h("div", notes("Example", example, imagesIn(example).map((image) => thumbnail(run, image))),
        shared.length > 1 && folded(`Earlier in the prompt (${shared.length - 1})`, shared.slice(0, -1).map(this.message)),
        shared.slice(-1).map(this.message)),
      h("div.columns", columns),
    );
    this.paint();
    // Not scrollIntoView, which would also move the page.
    const current = columns.find((column) => column.ariaCurrent);
    if (current) current.parentNode.scrollLeft = current.getBoundingClientRect().right - current.parentNode.getBoundingClientRect().right;
  }

  /** The first messages that all episodes have in common are shown once. */
  sharedPrompt(episodes) {
    const [first = [], ...others] = episodes.filter(({ turns }) => turns.length).map(({ turns }) => turns[0].messages);
    const differs = first.findIndex((message, at) => others.some((other) => asText(other[at]) !== asText(message)));
    return differs < 0 ? first : first.slice(0, differs);
  }

  column(episode, shared, chosen) {
    const parts = Object.entries(episode.rewards).map(([name, value]) => `${name} ${number(value)}`);
    return h(
      "article.episode",
      { ariaCurrent: chosen ? "true" : null },
      h("div.bar", h("h3", episode.id), statusBadge(episode.status), h("span.grow"), h("b.score", number(episode.reward))),
      h("div.muted", parts.join(" · ")),
      episode.reason && h("div.message", h("div.role", "reason"), h("pre", episode.reason)),
      episode.turns.map((turn, place) => [turn.messages.slice(place ? 0 : shared).map(this.message), this.reply(turn, place)]),
      notes("Notes", episode.info),
    );
  }

  reply(turn, place) {
    const facts = [
      `${turn.player ?? "turn"} ${place + 1}`,
      place > 0 && turn.parent !== place - 1 && (turn.parent === null ? "new branch" : `after turn ${turn.parent + 1}`),
      turn.advantage !== null && `advantage ${number(turn.advantage)}`,
      turn.reward !== null && `reward ${number(turn.reward)}`,
      turn.finish_reason === "length" && "cut off",
      !turn.train && "not trained",
    ];
    const plain = [turn.reasoning, turn.text, callsAsText(turn.tool_calls)].filter(Boolean).join("\n");
    const body = h("pre", { onpointerleave: hideTip }, turn.tokens?.map((text, at) => this.token(turn, text, at)) ?? plain);
    return h("div.message.reply", h("div.role", facts.filter(Boolean).join(" · ")), body, notes("Notes", turn.info));
  }

  token(turn, text, at) {
    if (!turn.logprobs.length) return text; // The reply was given, as in a warm start, and not sampled.
    const logprob = turn.logprobs[at];
    const onpointermove = (event) =>
      showTip(event, JSON.stringify(text), [
        ["log-probability", number(logprob)],
        ["probability", number(Math.exp(logprob ?? -Infinity))],
        ["version", number(turn.versions[at])],
        ["advantage", number(turn.advantage)],
      ]);
    const element = h("span.token", { onpointermove }, text);
    this.tokens.push([element, turn, at]);
    return element;
  }

  paint() {
    const { colour, scale: [low, colours, high] } = COLOURINGS[this.colouring](this.turns);
    for (const [element, turn, at] of this.tokens) element.style.background = colour(turn, at);
    const button = (name) =>
      h("button", { ariaPressed: `${name === this.colouring}`, onclick: () => ((this.colouring = name), this.paint()) }, name);
    const scale = h("span.scale", { style: `background: linear-gradient(to right, ${[colours[0], ...colours]})` });
    fill(this.controls, this.tokens.length > 0 &&
      [h("span.muted", low), scale, h("span.muted", high), h("span.choice", Object.keys(COLOURINGS).map(button))]);
  }
}

function statusBadge(status) {
  return h(["ok", "truncated", "failed"].includes(status) ? `span.badge.${status}` : "span.badge", status);
}
