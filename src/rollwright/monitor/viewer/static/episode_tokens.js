"use strict";
// The exact tokens of a reply, and their colours.

function tinted(variable, strength) {
  return `color-mix(in srgb, var(--${variable}) ${Math.round(55 * strength)}%, transparent)`;
}

/**
 * By their names in the address. Each takes all the episodes in sight, so that they share one scale. It gives the colour
 * of the token at `at` of a turn, and the scale: the label of its start, its colours, and the label of its end.
 */
const COLOURINGS = {
  logprob: {
    label: "Log-probability",
    fit: () => ({
      // JSON has no -Infinity, which arrives as null.
      colour: (turn, tokens, at) =>
        tinted("reward", Math.min(Math.sqrt(Math.max(-(tokens.logprobs[at] ?? -4), 0) / 4), 1)),
      scale: ["0", [tinted("reward", 0), tinted("reward", 1)], "−4"],
    }),
  },
  version: {
    label: "Version",
    fit(episodes) {
      const seen = new Set(episodes.flatMap((episode) => episode.tokens ?? []).flatMap((tokens) => tokens.versions));
      const versions = [...seen].sort((a, b) => a - b);
      const colours = versions.map((_, place) => tinted(`run${place % 8}`, 0.6));
      return {
        colour: (turn, tokens, at) => colours[versions.indexOf(tokens.versions[at])],
        scale: [number(versions[0]), colours, number(versions.at(-1))],
      };
    },
  },
  advantage: {
    label: "Advantage",
    fit(episodes) {
      const turns = episodes.flatMap((episode) => episode.turns);
      const most = turns.reduce((largest, turn) => Math.max(largest, Math.abs(turn.advantage ?? 0)), 0);
      return {
        colour: ({ advantage }) =>
          tinted(advantage < 0 ? "bad" : "good", (0.8 * Math.abs(advantage ?? 0)) / (most || 1)),
        scale: [number(-most || 0), [tinted("bad", 0.8), tinted("bad", 0), tinted("good", 0.8)], number(most)],
      };
    },
  },
};

function colourScale({ scale: [start, colours, end] }) {
  if (!colours.length) return null;
  const style = `background: linear-gradient(to right, ${colours.length > 1 ? colours : [colours[0], colours[0]]})`;
  return h("span.bar.muted", start, h("span.colour-scale", { style }), end);
}

/** Its tokens are built by `paint`. Until then it is the same text, at the same size. */
function tokenView(turn, tokens, needle) {
  const given =
    tokens.prefix && h("span.given", { title: "The reply was given this start, which is not trained" }, tokens.prefix);
  const sampled = h("span", { onpointermove: describe, onpointerleave: hideTip }, needle.mark(tokens.texts.join("")));

  function describe(event) {
    const at = event.target.closest(".token")?.at;
    if (at === undefined) return hideTip();
    const sampling = [
      ["log-probability", number(tokens.logprobs[at])],
      ["probability", number(Math.exp(tokens.logprobs[at] ?? -Infinity))],
      ["version", number(tokens.versions[at])],
    ];
    const lines = [
      ["id", `${tokens.ids[at]}`],
      ...(tokens.logprobs.length ? sampling : []),
      ["advantage", number(turn.advantage)],
    ];
    showTip(event, JSON.stringify(tokens.texts[at]), lines);
  }

  function paint({ colour }) {
    // A hit may span several tokens, so they are put into the marks that are there already.
    const stretches = [...sampled.childNodes];
    let at = 0;
    let used = 0;
    for (const stretch of stretches) {
      const pieces = document.createDocumentFragment();
      for (let left = stretch.textContent.length; left > 0;) {
        const text = tokens.texts[at].slice(used, used + left);
        // A reply that was given, as in a warm start, has nothing to be coloured by.
        const style = tokens.logprobs.length ? `background: ${colour(turn, tokens, at)}` : "";
        pieces.append(
          Object.assign(document.createElement("span"), { className: "token", textContent: text, style, at }),
        );
        left -= text.length;
        used += text.length;
        if (used === tokens.texts[at].length) [at, used] = [at + 1, 0];
      }
      if (stretch instanceof Text) stretch.replaceWith(pieces);
      else stretch.replaceChildren(pieces);
    }
  }

  return Object.assign(h("pre.tokens", given, sampled), { paint });
}
