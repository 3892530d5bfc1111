"use strict";
// The turns of an episode as a tree, one to a line, drawn as a history of commits is.

const OUTLINE_ROW_PIXELS = 26;
const OUTLINE_TREE_PIXELS = 96;

/** The turn that this one hangs from: the last whose reply it holds, or else one whose prompt it shares. */
function stemOf(turn) {
  return turn.follows ?? turn.source;
}

/**
 * For each turn: its lane, its stem's lane, and the lanes that run on above and below it. A turn keeps its lane open
 * until the last turn that hangs from it, which takes it over.
 */
function layOutTree(turns) {
  const lastChild = new Map(turns.map((turn, index) => [stemOf(turn), index]));
  const holders = [];
  const openLanes = () => holders.flatMap((holder, lane) => (holder === null ? [] : [lane]));
  return turns.map((turn, index) => {
    const above = openLanes();
    const from = stemOf(turn) === null ? -1 : holders.indexOf(stemOf(turn));
    const free = holders.includes(null) ? holders.indexOf(null) : holders.length;
    const lane = from >= 0 && lastChild.get(stemOf(turn)) === index ? from : free;
    holders[lane] = lastChild.has(index) ? index : null;
    return { lane, from, above, below: openLanes() };
  });
}

function treeRow({ lane, from, above, below }, turn, lanes) {
  const spacing = Math.min(14, OUTLINE_TREE_PIXELS / lanes);
  const x = (of) => 6 + of * spacing;
  const [middle, bottom] = [OUTLINE_ROW_PIXELS / 2, OUTLINE_ROW_PIXELS];
  const lines = [...above.map((of) => `M${x(of)} 0V${middle}`), ...below.map((of) => `M${x(of)} ${middle}V${bottom}`)];
  if (from >= 0 && from !== lane) lines.push(`M${x(from)} 0Q${x(from)} ${middle} ${x(lane)} ${middle}`);
  const node = svg(turn.follows === null ? "circle.start" : "circle", { cx: x(lane), cy: middle, r: 3.5 });
  return svg("svg", { width: x(lanes - 1) + 6, height: bottom }, svg("path", { d: lines.join("") }), node);
}

class TurnOutline {
  constructor(turns, choose) {
    const tree = layOutTree(turns);
    const lanes = tree.reduce((most, { lane }) => Math.max(most, lane + 1), 1);
    this.lines = turns.map((turn, index) => {
      const erred = turn.notes.some(([name]) => name === "tool_errors");
      return h(
        "button.outline-turn",
        { tabIndex: -1, onclick: () => choose(index) },
        treeRow(tree[index], turn, lanes),
        h("span.muted", index + 1),
        h("span.said", turn.player && h("b", `${turn.player} `), messageInShort(turn.reply) || ABSENT),
        erred && h("span.flag", { title: "A call of this turn failed" }, "error"),
        turn.finish_reason === "length" && h("span.flag", "cut off"),
        turn.reward !== null && h("b", { title: "This turn's reward" }, number(turn.reward)),
      );
    });
    this.element = h("div.outline", { role: "navigation", ariaLabel: "Turns" }, this.lines);
  }

  point(index) {
    if (this.current) this.current.ariaCurrent = null;
    this.current = this.lines[index];
    if (!this.current) return;
    this.current.ariaCurrent = "true";
    this.current.scrollIntoView({ block: "nearest" });
  }
}
