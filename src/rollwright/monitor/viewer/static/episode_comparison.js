"use strict";
// The episodes to set beside one: the others of its group, or those of its held-out example in other evaluations.

/** So many are shown until the reader chooses. */
const GROUP_COLUMNS = 8;
const EVALUATION_COLUMNS = 4;

/** A group's episodes in their order, each as its latest attempt. */
function latestAttempts(members) {
  return [...new Map(members.map((row) => [row.id, row])).values()].sort((a, b) => placeInGroup(a) - placeInGroup(b));
}

function groupColumns(rows, episode) {
  const at = rows.findIndex((row) => row.id === episode.id);
  const first = Math.max(Math.min(at - GROUP_COLUMNS / 2, rows.length - GROUP_COLUMNS), 0);
  return rows.slice(first, first + GROUP_COLUMNS);
}

/**
 * Splits the episodes that had one place among the held-out examples. Another example may have been given that place
 * at a resume. An episode that `keep_detail` has stripped has no example, and counts as having that of its neighbour.
 */
function splitByExample(slot, episode) {
  const rows = slot
    .filter((row) => row.step !== null)
    .sort((a, b) => a.step - b.step || placeInGroup(a) - placeInGroup(b));
  const known = rows.filter((row) => row.checksum !== null);
  const checksumOf = (row) => row.checksum ?? (known.findLast((other) => other.step <= row.step) ?? known[0])?.checksum;
  const isSame = (row) => row.task === episode.task && checksumOf(row) === checksumOf(episode);
  return { same: rows.filter(isSame), others: rows.filter((row) => !isSame(row)) };
}

/** The same sample in the first evaluation, the last and some between, with this episode among them. */
function evaluationColumns(rows, episode) {
  const alike = rows.filter((row) => placeInGroup(row) === placeInGroup(episode) && row.status !== "cancelled");
  const whole = alike.filter((row) => row.checksum !== null);
  const count = Math.min(EVALUATION_COLUMNS, whole.length);
  const spread = Array.from(
    { length: count },
    (_, at) => whole[Math.round((at * (whole.length - 1)) / (count - 1 || 1))],
  );
  return rows.filter((row) => spread.includes(row) || row.id === episode.id);
}

/** A button with an episode's reward. */
function rewardChip(row, label, pressed, onclick) {
  const title = `${row.id}: ${row.retried ? "retried" : row.status}, reward ${number(row.reward)}`;
  const kind = row.status === "failed" ? "button.reward-chip.failed" : "button.reward-chip";
  const value = row.reward === null ? row.status : number(row.reward);
  return h(
    kind,
    { key: `chip ${row.number}`, title, ariaPressed: `${pressed}`, onclick },
    label !== null && h("span", label),
    h("b", value),
  );
}

/** A column for each evaluation, with the mean of its samples and a chip for each. */
function evaluationScores({ same, others }, chip) {
  const steps = [...new Set(same.map((row) => row.step))];
  const column = (step) => {
    const rows = same.filter((row) => row.step === step);
    const rewards = rows.map((row) => row.reward).filter((reward) => reward !== null);
    const average = rows.length > 1 && h("span.average", `mean ${number(mean(rewards))}`);
    return h(
      "div.evaluation",
      h("div", h("b", `Step ${number(step)}`), " ", average),
      h(
        "div.bar",
        rows.map((row) => chip(row, null)),
      ),
    );
  };
  const different = new Set(others.map((row) => row.step)).size;
  const note =
    different > 0 && `Not shown: ${counted(different, "evaluation")} in which another example had this one's place.`;
  return [steps.map(column), note && h("span.muted", note)];
}

/** How many first messages all these episodes have in common. They are shown once, above the columns. */
function sharedOpening(episodes) {
  const opening = ({ turns, messages }) => turns[0].new.map((added) => JSON.stringify(messages[added.message]));
  const [first = [], ...others] = episodes.filter((episode) => episode.turns.length).map(opening);
  const differs = first.findIndex((message, at) => others.some((other) => other[at] !== message));
  return differs < 0 ? first.length : differs;
}

function columnHead(episode, href) {
  const title = episode.split === "eval" ? `Step ${number(episode.step)}` : episode.id;
  const link = h("a", { key: "alone", href, title: "Read it alone" }, title);
  const about = [episode.split === "eval" && episode.id, episode.retried && `attempt ${episode.attempt}`].filter(
    Boolean,
  );
  const parts = Object.entries(episode.rewards).map(([name, value]) => `${name} ${number(value)}`);
  const length = episode.stripped ? [] : [counted(episode.turns.length, "turn")];
  return [
    h(
      "div.bar",
      h("h3", link),
      statusBadge(episode),
      h("span.muted.grow", about.join(" · ")),
      h("b.score", number(episode.reward)),
    ),
    h("div.muted", [...length, ...parts].join(" · ")),
  ];
}
