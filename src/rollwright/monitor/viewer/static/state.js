"use strict";
// Where a run stands: whether it goes on, why it stopped, its main figures, and what the diagnosis has found.

const RECENT_STEPS = 5;
const STATE_BADGES = { live: "ok", finished: "info", stopped: "failed", killed: "failed" };
const STOP_CAUSES = { error: "by an error", signal: "by a signal", patience: "by `patience`", callback: "by a callback" };

function stateBadge(run) {
  const asked = run.news.state.cause === "signal";
  return h(`span.badge.${asked ? "warning" : (STATE_BADGES[run.state] ?? "plain")}`, run.state);
}

function stateSentence(run) {
  const { state, planned_steps: planned, progress, now, measured_at: measuredAt } = run.news;
  const steps = `${number(run.lastStep)}${planned >= run.lastStep ? ` of ${number(planned)}` : ""}`;
  const after = run.lastStep ? `after step ${steps}` : "before its first step";
  const cause = state.cause ? ` ${STOP_CAUSES[state.cause] ?? state.cause}` : "";
  switch (run.state) {
    case "reading":
      return `Reading the journal, ${percent(progress)}`;
    case "not started":
      return run.news.forks.length ? "This fork has not been started yet" : "Nothing is in its journal yet";
    case "finished":
      return cause ? `Finished early${cause}, ${after}` : `Finished ${after}`;
    case "stopped":
      return `Stopped${cause} ${after}`;
    case "killed":
      return `Killed ${after}`;
    case "live": {
      const left = run.secondsLeft === null ? 0 : run.secondsLeft - (now - measuredAt);
      const where = run.lastStep ? `Step ${steps} is done` : "The first step is under way";
      const rough = Number(left.toPrecision(2));
      return left > 0 ? `${where}, with about ${duration(rough < 120 ? rough : 60 * Math.round(rough / 60))} left` : where;
    }
    default:
      return `Last seen ${after}`;
  }
}

function stateCard(run, named) {
  const { state, held, now, planned_steps: planned, forks } = run.news;
  const isLive = run.state === "live";
  const ended = ["stopped", "killed"].includes(run.state);
  const when = state.at && (isLive ? `last wrote ${duration(Math.max(Math.round(now - state.at), 1))} ago` : moment(state.at));
  const hasFailures = state.cause === "error" && run.offersEpisodes({ status: "failed" });
  const failures = address.linkTo("episodes", { run: run.number ? run.name : null, status: "failed" });
  const notes = [
    run.state === "killed" &&
      "No process holds its folder, and it recorded no stop. That is what SIGKILL, a lack of memory or a lost machine leaves, or a copy of a live run. ",
    ended && (held && !EXPORTED ? "A process holds its folder, so it is starting again or still closing. " : "The same command resumes it. "),
    forks.slice(-1).map(({ parent, step }) => ["Forked from ", h("code", parent), ` at step ${number(step)}. `]),
    hasFailures && h("a", { href: failures }, "Look for failed episodes"),
  ].flat().filter(Boolean);
  return h("div.state",
    h("div.bar", named && h("b", dot(run.colour), run.name), stateBadge(run), h("h2.grow", withCode(stateSentence(run))), h("span.muted", when)),
    isLive && planned && h("progress", { max: planned, value: run.lastStep }),
    state.message && (state.cause === "error" ? h("pre.state-message", state.message) : h("div", withCode(state.message))),
    notes.length > 0 && h("div.muted", notes),
  );
}

/** The mean of a metric's last `most` values, with their steps, and the mean of its first as many. */
function recent(rows, key, most) {
  const having = rows.filter((row) => Number.isFinite(row[key]));
  if (!having.length) return [ABSENT];
  const count = Math.max(Math.min(most, Math.floor(having.length / 2)), 1);
  const value = (some) => number(mean(some.map((row) => row[key])));
  const steps = (some) => stepRange(some[0].step, some.at(-1).step);
  const [first, last] = [having.slice(0, count), having.slice(-count)];
  const since = rows.length - 1 - rows.indexOf(having.at(-1));
  return [
    value(last),
    steps(last),
    since > 0 && h("span.stale", `none in ${stepRange(rows.at(-since).step, rows.at(-1).step)}`),
    having.length > 1 && `from ${value(first)} at ${steps(first)}`,
  ];
}

function episodeCounts({ steps }) {
  const total = (of) => sum(steps.map(of));
  // Format 1 left every failed episode out.
  const leftOut = total((row) => row.left_out ?? row.failed);
  const failed = total((row) => row.failed);
  return [number(total((row) => row.episodes) - leftOut), null, `${number(failed)} failed, ${number(leftOut)} left out`];
}

function stepTimes({ steps }) {
  const seconds = steps.map((row) => row.seconds);
  return [duration(median(seconds)), null, steps.length > 0 && `${counted(steps.length, "step")} in ${duration(sum(seconds))}`];
}

/** Each tile is a name and a function from a run to its figure, the steps that it is of, and notes. */
function tilesOf(runs, supervised) {
  const best = ({ news }) => (news.best ? [number(news.best.reward), `step ${number(news.best.step)}`, "by held-out reward"] : [ABSENT]);
  return [
    supervised ? ["Loss", (run) => recent(run.steps, "loss", RECENT_STEPS)] : ["Reward", (run) => recent(run.steps, "reward", RECENT_STEPS)],
    runs.some((run) => run.evaluations.length) && ["Held-out reward", (run) => recent(run.evaluations, "reward", 1)],
    runs.some((run) => run.news.best) && ["Best model kept", best],
    ["Episodes trained on", episodeCounts],
    ["Step time, median", stepTimes],
  ].filter(Boolean);
}

function tile([name, figuresOf], runs, named) {
  const figure = (run) => {
    const [value, steps, ...notes] = figuresOf(run);
    return h("div.tile-figure", h("div", named && dot(run.colour), h("b", value), steps && h("span.muted", ` ${steps}`)),
      notes.filter(Boolean).map((note) => h("div.muted", note)));
  };
  return h("div.card.tile", h("h3.muted", name), runs.map(figure));
}

function findingsOf(runs, named) {
  const rank = ({ finding }) => 2 * !finding.active + (finding.severity !== "warning");
  const all = runs.flatMap((run) => run.findings.map((finding) => ({ run, finding }))).sort((a, b) => rank(a) - rank(b));
  const warnings = all.filter((each) => rank(each) === 0).length;
  let verdict = warnings ? `${counted(warnings, "warning")} to look at` : "No fault stands out in the metrics.";
  if (!runs.every((run) => run.diagnosed)) verdict = "Looking…";
  else if (!all.length && !runs.some((run) => run.steps.length)) verdict = "It begins with the first step.";
  const line = ({ run, finding: { active, severity, text, name, first_step: first, last_step: last } }) =>
    h(active ? "div.finding" : "div.finding.past",
      h(active ? `span.badge.${severity}` : "span.badge", active ? severity : "over"),
      h("span", named && [dot(run.colour), h("b", run.name), " "], withCode(text)),
      h("span.muted", h("div", stepRange(first, last)), h("code", { title: "Its name, for the setting `silence`" }, name)),
    );
  const [active, over] = [true, false].map((wanted) => all.filter(({ finding }) => finding.active === wanted).map(line));
  return [
    h("div.bar", h("h2", "Diagnosis"), h("span.muted", verdict)),
    active,
    // A long run has many, which would push its curves out of sight.
    over.length > 0 && h("details", h("summary.muted", `${counted(over.length, "finding")} that no longer ${over.length > 1 ? "hold" : "holds"}`), over),
  ];
}
