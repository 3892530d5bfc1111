"use strict";
// The parts of the timeline: bars of episodes on a canvas, and the learner's work and the axis as SVG.

const PHASES = ["waiting", "sampling", "environment", "reward"];
const REACH_PIXELS = 5;
const MAX_LANE_PIXELS = 22;

function themed(variable) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${variable}`).trim();
}

/** An episode as the timeline draws it, from its attempts as the server gives them. */
function timedEpisode(given) {
  const attempts = given.map((attempt) => {
    const end = attempt.spans.reduce((last, span) => Math.max(last, span[2]), 0);
    return { ...attempt, start: attempt.spans[0][1], end };
  });
  const seconds = sum(attempts.map(({ start, end }) => end - start));
  return { id: attempts[0].id, attempts, start: attempts[0].start, end: attempts.at(-1).end, seconds };
}

/** Puts each episode in the first lane that is free when it starts. Of those that start together, the slowest is first. */
function packLanes(episodes) {
  const lanes = [];
  for (const episode of episodes.toSorted((a, b) => a.start - b.start || b.end - a.end)) {
    const free = lanes.find((lane) => lane.at(-1).end < episode.start);
    if (free) free.push(episode);
    else lanes.push([episode]);
  }
  return lanes;
}

/** Lanes of episodes. Thousands of bars are too many for SVG. */
class TimelineBars {
  canvas = h("canvas");
  lanes = [];

  /** `marked` episodes are drawn last and thick enough to be seen, however thin their lanes are. */
  draw(lanes, x, { height, marked = new Set(), chosen, lines = [] }) {
    Object.assign(this, { lanes, x, marked, laneHeight: height / Math.max(lanes.length, 1) });
    this.canvas.style.height = `${height}px`;
    this.canvas.width = Math.round(x.to * devicePixelRatio);
    this.canvas.height = Math.round(height * devicePixelRatio);
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.colours = Object.fromEntries([...PHASES, "bad", "line", "muted", "ink"].map((name) => [name, themed(name)]));
    pen.fillStyle = this.colours.line;
    for (const time of lines) pen.fillRect(Math.round(x.pixel(time)), 0, 1, height);
    const thickness = this.laneHeight >= 4 ? Math.round(0.72 * this.laneHeight) : this.laneHeight;
    for (const onTop of [false, true]) {
      lanes.forEach((lane, place) => {
        for (const episode of lane.filter(({ id }) => marked.has(id) === onTop)) {
          const thick = onTop ? Math.max(thickness, 3) : thickness;
          const top = Math.min(Math.max((place + 0.5) * this.laneHeight - thick / 2, 0), height - thick);
          this.drawEpisode(pen, episode, thick >= 3 ? Math.round(top) : top, thick, episode.id === chosen);
        }
      });
    }
    this.canvas.dataset.drawn = "yes";
  }

  drawEpisode(pen, episode, top, thickness, chosen) {
    const bar = (colour, start, end, y, height) => {
      const [left, right] = [Math.max(this.x.pixel(start), -1), Math.min(this.x.pixel(end), this.x.to + 1)];
      pen.fillStyle = this.colours[colour];
      if (right >= left) pen.fillRect(left, y, Math.max(right - left, 0.5), height);
    };
    if (episode.attempts.length > 1) bar("muted", episode.start, episode.end, top + thickness / 2 - 0.5, Math.min(thickness, 1));
    for (const { spans, status, end } of episode.attempts) {
      for (const [phase, from, to] of spans) bar(phase, from, to, top, thickness);
      pen.fillStyle = this.colours.bad;
      if (status === "failed") pen.fillRect(Math.round(this.x.pixel(end)) - 2, top - 1, 4, thickness + 2);
    }
    if (chosen) {
      const [left, right] = [this.x.pixel(episode.start), this.x.pixel(episode.end)];
      pen.strokeStyle = this.colours.ink;
      pen.strokeRect(left - 1.5, top - 1.5, right - left + 3, thickness + 3);
    }
  }

  /** The attempt nearest to the pointer, within reach of it. A lane may be thinner than a pixel. */
  attemptAt(event) {
    const box = this.canvas.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    let [nearest, least] = [null, REACH_PIXELS];
    this.lanes.forEach((lane, place) => {
      const fromMiddle = Math.abs((place + 0.5) * this.laneHeight - top);
      if (fromMiddle > this.laneHeight / 2 + REACH_PIXELS) return;
      for (const episode of lane) {
        const thickness = Math.max(this.laneHeight, this.marked.has(episode.id) ? 3 : 0);
        for (const attempt of episode.attempts) {
          const across = Math.max(this.x.pixel(attempt.start) - left, left - this.x.pixel(attempt.end), 0);
          // Of bars that lie over each other, the marked one is on top.
          const distance = Math.hypot(across, Math.max(fromMiddle - thickness / 2, 0)) - (this.marked.has(episode.id) ? 0.01 : 0);
          if (distance < least) [nearest, least] = [attempt, distance];
        }
      }
    });
    return nearest;
  }
}

/** The learner's work, the ends of steps and evaluations, and the weight updates. */
function learnerDrawing(marks, x) {
  const ofKind = (kind) => marks.filter((mark) => mark.kind === kind);
  // Too many signs would hide what they mark, and only some of them would mislead.
  const ifFew = (some) => (some.length * 8 < x.to ? some.filter(({ at }) => at <= x.high) : []);
  const spaced = (some, pixels) => {
    const kept = [];
    for (const mark of some.filter(({ at }) => at <= x.high)) {
      if (x.pixel(mark.at) >= (kept.length ? x.pixel(kept.at(-1).at) + pixels : 0)) kept.push(mark);
    }
    return kept;
  };
  const busy = (stretch) => {
    const [left, right] = stretch.map((time) => Math.min(Math.max(x.pixel(time), 0), x.to));
    return right > 0 && left < x.to ? `M${left},22H${Math.max(right, left + 1)}v18H${left}z` : "";
  };
  const at = (mark) => ({ transform: `translate(${x.pixel(mark.at)},0)` });
  const label = (mark) => svg("text", { ...at(mark), y: 12 }, `step ${number(mark.number)}`);
  return svg("svg", { width: x.to, height: 54 },
    svg("path.busy", { d: ofKind("step").flatMap((mark) => mark.busy).map(busy).join("") }),
    ifFew(ofKind("step")).map((mark) => svg("line.step", { ...at(mark), y1: 17, y2: 44 })),
    spaced(ofKind("step"), 76).map(label),
    ifFew(ofKind("serving")).map((mark) => svg("path.serving", { ...at(mark), d: "M-4,46h8l-4,7z" })),
    ifFew(ofKind("evaluation")).map((mark) => svg("circle", { ...at(mark), cy: 31, r: 4 })),
  );
}

function timeAxis(x) {
  const inner = ({ value }) => x.pixel(value) > 8 && x.pixel(value) < x.to - 8;
  const tick = ({ value, label }) =>
    svg("g.tick.x", { transform: `translate(${x.pixel(value)},0)` }, svg("line", { y2: 5 }), svg("text", { y: 18 }, label));
  return svg("svg", { width: x.to, height: 24 }, timeTicks(x.low, x.high, ((x.high - x.low) * 84) / x.to).filter(inner).map(tick));
}
